"""Optional TensorBoard logging."""

from collections.abc import Mapping
from pathlib import Path

from dtfl_flower.records.rows import RoundRow


class TensorBoardLog:
    def __init__(self, folder: Path, first_round: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # After resuming, TensorBoard hides the rounds that are about to be done again.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_round)

    def add(self, row: RoundRow, metrics: Mapping[str, float]) -> None:
        for name, value in {**metrics, **row._asdict()}.items():
            if name not in ("round", "metric") and isinstance(value, int | float):
                self._writer.add_scalar(name, value, row.round)

    def close(self) -> None:
        self._writer.close()
