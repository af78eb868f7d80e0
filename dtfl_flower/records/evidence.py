"""A run's `evidence/`: the predictor's weights and inputs, in one file for each recent round."""

from collections.abc import Callable
from pathlib import Path

from predictor.evidence import Evidence, Question, predictor_in, question_in
from predictor.model import Predictor
from predictor.settings import PredictorSettings
from twins.base.errors import InputError
from twins.base.storage import array_bytes, read_arrays

FORMAT_VERSION = 1
KIND = "evidence"


def _path(folder: Path, server_round: int, kept: int) -> Path:
    """Names are reused in turn, which bounds the folder however often a run is resumed."""
    return folder / "evidence" / f"{(server_round - 1) % kept + 1}.safetensors"


def write_evidence(
    folder: Path,
    settings: PredictorSettings,
    server_round: int,
    evidence: Evidence | None,
    name: Callable[[int], str],
) -> None:
    if not (evidence and evidence.asked and settings.explain_rounds):
        return
    details = {
        "round": server_round,
        "feature_set": evidence.feature_set,
        "devices": list(map(name, evidence.devices.tolist())),
    }
    path = _path(folder, server_round, settings.explain_rounds)
    path.parent.mkdir(exist_ok=True)
    # Not synced, which would slow each round: resuming does not need it, and readers check it.
    path.write_bytes(array_bytes(KIND, FORMAT_VERSION, evidence.to_arrays(), details))


def read_evidence(
    folder: Path, kept: int, server_round: int, device: str
) -> tuple[Predictor, list[Question]]:
    """Return that round's predictor, and what it was asked about the device, in order."""
    if not (kept and (folder / "evidence").is_dir()):
        raise InputError("the run kept no evidence from a predictor")
    path = _path(folder, server_round, kept)
    arrays, details = read_arrays(path, KIND, FORMAT_VERSION)
    try:
        if details["round"] != server_round:
            raise InputError(f"only the last {kept} rounds are kept (predictor.explain-rounds)")
        rows = [row for row, name in enumerate(details["devices"]) if name == device]
        questions = [question_in(arrays, row) for row in rows]
        return predictor_in(arrays, details["feature_set"]), questions
    except (LookupError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is incomplete ({error!r})") from error
