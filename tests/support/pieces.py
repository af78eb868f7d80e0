"""Takes a trainer's pieces apart."""

from types import SimpleNamespace

FIGURES = ("steps", "loss", "squared_loss", "first_loss")


def by_job(pieces):
    """Return each job's arrays and figures, in the order of the jobs."""
    found = {
        position: SimpleNamespace(
            arrays=piece.arrays_of(place), **{key: getattr(piece, key)[place] for key in FIGURES}
        )
        for piece in pieces
        for place, position in enumerate(piece.positions)
    }
    return [found[position] for position in range(len(found))]
