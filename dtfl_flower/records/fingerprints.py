"""Checksums of what a config only names: the data, the fleet's files and the user's code."""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from dtfl_flower.config.learning import PRETRAINED
from dtfl_flower.config.references import references_in
from dtfl_flower.config.user_code import running_code_digest
from dtfl_flower.experiment import Experiment
from dtfl_flower.records.resuming import FIXED_CONTENTS
from simulation.fleets.trace_logs import log_files
from twins.base.folders import visible_files

FILE_KEYS = ("fleet", "predictor.file", "incentive.validation-data")


class Fingerprints:
    """Files are read at once, since they may be edited while the run goes on."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, values = experiment, experiment.config.values()
        self.contents = {
            key: _checksum(_bytes_under(Path(values[key]), key))
            for key in FILE_KEYS
            if Path(values[key]).is_absolute()
        }
        """By config key, for the summary. The data set has a fingerprint of its own there."""
        for key, reference in references_in(values).items():
            if key != "dataset":
                given = _given_to_model(experiment) if key == "model" else ()
                code = running_code_digest(key, reference).encode()
                self.contents[key] = _checksum([code, *given])
        if experiment.config.model.startswith(PRETRAINED):
            self.contents["model"] = experiment.frozen.checksum[:8]
        if not experiment.config.nodes_hold_data and (owners := experiment.data.owners):
            self.contents["client-column"] = _checksum([owners.codes])

    def fixed(self) -> dict[str, str]:
        """Describe what must not change when the run resumes, as its checkpoints spell it."""
        layout = self._experiment.layout
        shapes = _checksum([repr(layout.shapes).encode()])
        found = {"model": f"{layout.weight_count:,} weights (checksum {shapes})"}
        if not self._experiment.config.nodes_hold_data:
            data = self._experiment.data
            checksum = _checksum([data.x_train, data.y_train, data.x_test, data.y_test])
            found["data set"] = f"{len(data.y_train):,} examples (checksum {checksum})"
        for key, what in FIXED_CONTENTS.items():
            if key in self.contents:
                found[what] = f"(checksum {self.contents[key]})"
        return found


def _given_to_model(experiment: Experiment) -> Iterator[Any]:
    """Yield what a factory may have read from files: sizes, and weights that no seed changes."""
    yield repr(experiment.layout.shapes).encode()
    config, build, schema = experiment.config, experiment.task.build_model, experiment.schema
    reseeded = build(config.model, schema.input_shape, schema.outputs, config.seed + 1)
    for own, other in zip(experiment.model.parameters(), reseeded.parameters(), strict=False):
        if own is not other and torch.equal(own, other):
            yield own.detach().cpu().flatten().view(torch.uint8).numpy()


def _bytes_under(path: Path, key: str) -> Iterator[bytes]:
    """A folder's own name does not count. Those in it do: they name devices or classes."""
    if not path.is_dir():
        yield path.read_bytes()
        return
    for file in log_files(path) if key == "fleet" else visible_files(path):
        yield ascii((file.relative_to(path).as_posix(), file.stat().st_size)).encode()
        yield file.read_bytes()


def _checksum(parts: Iterable[Any]) -> str:
    total = 0
    for part in parts:
        total = zlib.crc32(part, total)
    return f"{total:08x}"
