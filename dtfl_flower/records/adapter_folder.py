"""A run's `adapter/`: what peft needs to use the result without this package."""

import json
import tempfile
from pathlib import Path
from typing import cast

import torch

from dtfl_flower.experiment import Experiment
from dtfl_flower.records.own_files import OwnFiles
from dtfl_flower.tasks.adapters.adapted import Adapted
from dtfl_flower.tasks.adapters.peft_folder import save_for_peft
from dtfl_flower.tasks.models.shrinking import shrink
from dtfl_flower.tasks.models.state import load_arrays
from twins.base.arrays import Arrays

ADAPTER, LABELS = "adapter", "labels.json"


def write_adapter(experiment: Experiment, trained: Arrays, files: OwnFiles) -> None:
    """A run of any other model has none."""
    if not isinstance(experiment.model, Adapted):
        return
    shared = experiment.frozen.shared(torch.device("cpu"))
    model = cast(
        Adapted, load_arrays(shrink(experiment.model, None, shared=shared), trained, shared)
    )
    with tempfile.TemporaryDirectory() as scratch:
        save_for_peft(model, experiment.config.model, Path(scratch))
        for path in sorted(filter(Path.is_file, Path(scratch).iterdir())):
            files.write(f"{ADAPTER}/{path.name}", path.read_bytes())
    schema = experiment.schema
    if labels := [*schema.classes, *(target.model_dump() for target in schema.targets)]:
        files.write(f"{ADAPTER}/{LABELS}", json.dumps(labels, indent=2).encode())
