"""Describes torchvision's classifiers, and checks their sub-models at half width.

    python benchmarks/shrinking.py [NAME ...] --out new.jsonl --against old.jsonl

To measure another version, put its checkout on PYTHONPATH. Models already in `--out` are skipped.
The check here is plain PyTorch, and shares nothing with the one inside `describe_model`.
"""

import argparse
import json
import logging
import math
import signal
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor, nn

from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.tasks.models.shrinking import shrink
from strategies.submodels.layout import ModelLayout
from strategies.submodels.masks import Mask

FIXED_SIDES_PX = {"inception": 299, "maxvit": 224}
RANDOM_LAYERS = (nn.Dropout, torchvision.ops.StochasticDepth)
TOLERANCE = 0.01
"""Of a layer's output. Rounding grows with depth, but one wrong column in a hundred gives 0.1."""

Row = dict[str, Any]


def layer_outputs(model: nn.Module, x: Tensor, training: bool) -> dict[str, Tensor]:
    """In an untrained deep model, the logits alone hardly show what the first layers did."""
    outputs, hooks = {}, []
    model.train(training)
    for name, layer in model.named_modules():
        if isinstance(layer, RANDOM_LAYERS):
            layer.eval()
        elif isinstance(layer, nn.Linear | nn.Conv2d):

            def keep(layer: nn.Module, _: Any, output: Tensor, name: str = name) -> None:
                outputs[name] = output.movedim(-1 if isinstance(layer, nn.Linear) else 1, 0).clone()

            hooks.append(layer.register_forward_hook(keep))
    with torch.no_grad():
        model(x)
    for hook in hooks:
        hook.remove()
    return outputs


def largest_error(model: nn.Module, mask: Mask, shape: tuple[int, ...]) -> float:
    """Compare the sub-model with `model`, whose pruned weights this sets to zero."""
    for parameter in map(Tensor.detach, model.parameters()):
        if parameter.min() == parameter.max():  # Zero heads and equal scales would hide errors.
            parameter.add_(0.1 * torch.rand_like(parameter))
    small, x, errors = shrink(model, mask), torch.randn(2, *shape), []
    for name, parameter in model.named_parameters():
        for axis, kept in enumerate(mask.kept[name]):
            parameter.detach().index_fill_(axis, torch.from_numpy(np.flatnonzero(~kept)), 0)
    for training in (False, True):
        try:
            found = layer_outputs(small, x, training)
        except RuntimeError:
            return math.inf
        for name, whole in layer_outputs(model, x, training).items():
            expected = whole[mask.kept[f"{name}.weight"][0]].double()
            errors.append((found[name] - expected).norm() / expected.norm().clamp(min=1e-30))
    return float(torch.stack(errors).max())


def shares(model: nn.Module, layout: ModelLayout, mask: Mask | None) -> Row:
    """Return the shares of parameters in tensors that can shrink, and gone at half width."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    kept = {name: math.prod((mask or layout).shapes[name]) for name in sizes}
    total = sum(sizes.values())
    can_shrink = sum(size for name, size in sizes.items() if kept[name] < size) / total
    return {"can_shrink": can_shrink, "gone": 1 - sum(kept.values()) / total}


def give_up(*_: Any) -> None:
    raise SystemExit  # No `except Exception` can swallow it.


def measure(name: str, side_px: int, limit_s: float, checks: bool) -> Row:
    torch.manual_seed(0)
    family, arguments = name.split("_")[0], {}
    side_px = FIXED_SIDES_PX.get(family, side_px)
    if family == "vit":  # A side is a whole number of patches.
        side_px = arguments["image_size"] = side_px - side_px % int(name.split("_")[-1])
    with warnings.catch_warnings(action="ignore"):
        model = torchvision.models.get_model(name, **arguments)
    row: Row = {"model": name, "side_px": side_px}
    started_s, started_cpu_s = time.perf_counter(), time.process_time()
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    try:
        layout = describe_model(model, (3, side_px, side_px))
    except (SystemExit, Exception) as error:
        return row | {
            "failure": f"over {limit_s:g} s" if type(error) is SystemExit else repr(error)
        }
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    row |= {"wall_s": time.perf_counter() - started_s, "cpu_s": time.process_time() - started_cpu_s}
    rng = np.random.default_rng(1)
    mask = layout.mask(0.5, [rng.permutation(size) for size in layout.group_sizes])
    row |= shares(model, layout, mask)
    if checks:
        row["error"] = largest_error(model, mask, (3, side_px, side_px)) if mask else 0.0
    return row


def rows_in(path: Path | None) -> dict[str, Row]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {row["model"]: row for row in map(json.loads, lines)}


def verdict(row: Row) -> str:
    if "failure" in row:
        return str(row["failure"])
    check = "unchecked" if "error" not in row else "right" if row["error"] < TOLERANCE else "WRONG"
    return f"{row['can_shrink']:6.1%} can shrink, {row['gone']:5.1%} gone, {check}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--against", type=Path, help="the --out of another version")
    parser.add_argument("--side-px", type=int, default=224, help="where a model takes any size")
    parser.add_argument("--limit-s", type=float, default=120, help="of CPU time, to describe one")
    parser.add_argument("--no-check", action="store_true")
    given = parser.parse_args()
    logging.getLogger("dtfl").setLevel(logging.ERROR)
    signal.signal(signal.SIGPROF, give_up)
    done, before = rows_in(given.out), rows_in(given.against)
    for name in given.names or torchvision.models.list_models(torchvision.models):
        row = done.get(name) or measure(name, given.side_px, given.limit_s, not given.no_check)
        if given.out and name not in done:
            with given.out.open("a") as file:
                print(json.dumps(row), file=file)
        times = " ".join(f"{row.get(key, math.nan):5.1f} {key}" for key in ("wall_s", "cpu_s"))
        line = f"{name:20} {times}  {verdict(row)}"
        if old := before.get(name):
            fell = old.get("error", 1) < TOLERANCE and row.get("gone", 0) < old["gone"] - 1e-9
            line += f"  | before: {verdict(old)}{'  FELL' * fell}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
