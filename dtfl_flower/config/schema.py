"""The one schema for pyproject.toml, `--run-config`, TOML files and `--set`."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError
from pydantic.fields import FieldInfo

from dtfl_flower.config.leaf_folders import leaf_splits
from dtfl_flower.config.learning import (
    BUILT_IN_DATASETS,
    ON_NODES,
    PRETRAINED,
    TABLE_SUFFIXES,
    PartitionSettings,
    TaskSettings,
)
from dtfl_flower.config.lora import LoraSettings
from dtfl_flower.config.metrics import MetricSettings
from dtfl_flower.config.migration import KEPT, STOPPING_KEYS, as_stored, upgraded
from dtfl_flower.config.suited import SHORT_ROUNDS, with_suited_training
from dtfl_flower.config.training import TrainingSettings
from predictor.settings import PredictorSettings
from simulation.conduct import ParticipantSettings
from simulation.fleets.settings import NetworkSettings, TraceSettings
from strategies.baselines import settings as baselines
from strategies.hierarchy.settings import HierarchySettings
from strategies.incentives.settings import IncentiveSettings
from strategies.settings import (
    CompressionSettings,
    NodeSettings,
    PruningSettings,
    RoundSettings,
    ServerSettings,
    TwinSettings,
)
from twins.base.errors import InputError
from twins.settings import HardwareSettings, Settings, SquareSettings, SyntheticSettings

Values = dict[str, Any]
"""Settings by dotted key."""

NAMED_FLEETS = ("auto", "synthetic", "ideal", "square", "real")
HIERARCHIES = ("hierarchical", "game", "dacm", "hierfavg")
DEFAULT_NUM_CLIENTS = 50
MAX_CLIENTS = 1_000_000
TWIN_LEVERS: Values = {
    "stop-in-time": True,
    "averaging": 0.2,
    "compression.up-bits": 2,
    "compression.down-bits": 6,
}
PRESETS: dict[str, Values] = {
    "twin": TWIN_LEVERS,
    "oracle": TWIN_LEVERS,
    "fedcs": {"fedcs.uploads": "sequential"},
    "twin-paper": {
        "predictor.features": "seven",
        "pruning.mode": "after-training",
        "pruning.min-width": 0.3,
        "pruning.levels": 8,
        "twin.allocation": "least-pruning",
        "link-sensor": True,
    },
    **{name: {"link-sensor": True} for name in HIERARCHIES},
}
"""Defaults that come with a strategy's name. A key that the user sets wins."""

PRETRAINED_WAIT_S = 600.0


class RunSettings(Settings):
    strategy: str = "twin"
    """A name from the strategies page, or `module:callable`."""
    engine: Literal["batched", "flower", "ray"] = "batched"
    """Where simulated clients train: in this process, on Flower's nodes or on a Ray cluster.
    `flwr run` defaults to `flower`."""
    api: Literal["train", "fit"] = "train"
    """`fit` runs the strategy's `configure_fit` face with a NumPyClient."""
    model: str = "mlp"
    """`mlp`, `2nn`, `lenet`, `cnn`, `resnet18`, `gru`, `hf:OWNER/NAME` or `module:callable`."""
    model_mbit: float = Field(0.0, ge=0)
    """The size at which the whole model is charged, to follow a paper; 0 is its true size."""
    fleet: str = "auto"
    """`auto`, `synthetic`, `ideal`, `square`, `real`, a fleet file or a folder of logs. `auto` is
    `real` on SuperNodes and `synthetic` elsewhere."""
    uplink: Literal["auto", "shared", "independent"] = "auto"
    """Whether devices split one band. `auto` is `independent` on a real fleet, else `shared`."""
    num_clients: int = Field(0, ge=0, le=MAX_CLIENTS)
    """Devices in the fleet. 0 is Flower's number of nodes, or a fleet file's, or else 50. On a real
    fleet, the nodes to wait for before the first round."""
    num_server_rounds: int = Field(30, ge=1)
    """The most rounds to run."""
    max_clock_s: float = Field(0.0, ge=0)
    """Stop after the round in which the clock passes this; 0 is off."""
    evaluate_every: int = Field(1, ge=1)
    """Rounds between central evaluations. The last round is always evaluated."""
    averaging: float = Field(0.0, ge=0, le=1)
    """Evaluate and save a moving average of the models, which spans this share of the rounds so
    far; 0 is off. Devices still train the newest model. It is 0.2 for `twin` and `oracle`."""
    out_dir: str = "runs"
    """Each run makes its own folder in this one, unless `--out` names it."""
    resume: str = ""
    """A run's folder to continue, as `dtfl run --resume --out` does."""
    checkpoint_every_s: float = Field(10.0, ge=0)
    """Wall time between checkpoints, which are written as rounds end; 0 is every round."""
    tensorboard: bool = False
    """Also log each round to `tensorboard/` in the run's folder. Needs the `tensorboard` extra."""


class Config(
    TrainingSettings,
    PartitionSettings,
    TaskSettings,
    MetricSettings,
    NetworkSettings,
    RoundSettings,
    RunSettings,
):
    lora: LoraSettings = Field(default_factory=LoraSettings)
    twin: TwinSettings = Field(default_factory=TwinSettings)
    pruning: PruningSettings = Field(default_factory=PruningSettings)
    compression: CompressionSettings = Field(default_factory=CompressionSettings)
    predictor: PredictorSettings = Field(default_factory=PredictorSettings)
    server: ServerSettings = Field(default_factory=ServerSettings)
    nodes: NodeSettings = Field(default_factory=NodeSettings)
    hardware: HardwareSettings = Field(default_factory=HardwareSettings)
    synthetic: SyntheticSettings = Field(default_factory=SyntheticSettings)
    square: SquareSettings = Field(default_factory=SquareSettings)
    hierarchy: HierarchySettings = Field(default_factory=HierarchySettings)
    incentive: IncentiveSettings = Field(default_factory=IncentiveSettings)
    participants: ParticipantSettings = Field(default_factory=ParticipantSettings)
    trace: TraceSettings = Field(default_factory=TraceSettings)
    over_selection: baselines.OverSelectionSettings = Field(
        default_factory=baselines.OverSelectionSettings
    )
    oort: baselines.OortSettings = Field(default_factory=baselines.OortSettings)
    fedcs: baselines.FedCsSettings = Field(default_factory=baselines.FedCsSettings)
    power_of_choice: baselines.PowerOfChoiceSettings = Field(
        default_factory=baselines.PowerOfChoiceSettings
    )
    refl: baselines.ReflSettings = Field(default_factory=baselines.ReflSettings)
    heterofl: baselines.HeteroFlSettings = Field(default_factory=baselines.HeteroFlSettings)
    federated_dropout: baselines.DropoutSettings = Field(default_factory=baselines.DropoutSettings)
    fedbuff: baselines.FedBuffSettings = Field(default_factory=baselines.FedBuffSettings)
    pyramidfl: baselines.PyramidFlSettings = Field(default_factory=baselines.PyramidFlSettings)
    fedbalancer: baselines.FedBalancerSettings = Field(
        default_factory=baselines.FedBalancerSettings
    )
    pisces: baselines.PiscesSettings = Field(default_factory=baselines.PiscesSettings)
    flower: baselines.FlowerSettings = Field(default_factory=baselines.FlowerSettings)

    @property
    def has_edges(self) -> bool:
        return self.strategy in HIERARCHIES

    @property
    def wait_s(self) -> float:
        """Few devices train a transformer within the usual wait."""
        is_heavy = self.model.startswith(PRETRAINED) and not self.deadline_s
        return PRETRAINED_WAIT_S if is_heavy else super().wait_s

    def values(self) -> Values:
        return flatten(self.model_dump())


def _fields(settings: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in settings.model_fields.items():
        key, kind = prefix + name.replace("_", "-"), field.annotation
        if isinstance(kind, type) and issubclass(kind, Settings):
            yield from _fields(kind, f"{key}.")
        else:
            yield key, field


FIELDS = dict(_fields(Config))
DEFAULTS: Values = {key: field.default for key, field in FIELDS.items()}
NOT_SET = "default"
IMPLIED_KEYS = {
    "partition",
    "latency-s",
    "model",
    "optimiser",
    "learning-rate",
    *SHORT_ROUNDS,
    *(key for preset in PRESETS.values() for key in preset),
}
"""Their defaults follow from other keys."""
FLOWER_DEFAULTS: Values = DEFAULTS | dict.fromkeys(IMPLIED_KEYS, NOT_SET) | {"engine": "flower"}
"""Flower passes every key, whether or not the user set it, so these must tell the two apart."""


def flatten(table: Mapping[str, Any], prefix: str = "") -> Values:
    values: Values = {}
    for key, value in table.items():
        nested = isinstance(value, Mapping)
        values |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return values


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return "; did you mean ...?" if a choice is close to `word`, or ends in it."""
    word, choices = word.lower().replace("_", "-"), list(choices)
    close = [choice for choice in choices if f".{choice.lower()}".endswith(f".{word}")]
    close = close or [choice for choice in choices if word.endswith(f".{choice}")]
    close = close or difflib.get_close_matches(word, choices, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _require_known(key: str) -> None:
    if key not in FIELDS:
        raise InputError(f"unknown key {key!r}{suggestion(key, FIELDS)}")


def is_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    if key == "fleet":
        return value not in NAMED_FLEETS
    if key in ("dataset", "incentive.validation-data"):
        return value.lower().endswith((".npz", *TABLE_SUFFIXES)) or value.startswith(
            (".", "/", "~")
        )
    return key in ("data-dir", "out-dir", "resume", "predictor.file")


def anchored(values: Mapping[str, Any], folder: Path) -> Values:
    """Make the paths among `values` absolute, relative to `folder`."""
    name = values.get("dataset")
    if name and name not in (*BUILT_IN_DATASETS, ON_NODES) and (folder / str(name)).is_dir():
        values = {**values, "dataset": str((folder / name).absolute())}  # Not a hub name.
    model = str(values.get("model", ""))
    place = folder / Path(model.removeprefix(PRETRAINED)).expanduser()
    if model.startswith(PRETRAINED) and model != PRETRAINED and place.is_dir():
        values = {**values, "model": f"{PRETRAINED}{place.resolve()}"}
    return {
        key: str((folder / Path(value).expanduser()).resolve()) if is_path(key, value) else value
        for key, value in values.items()
    }


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error


def read_values(path: Path) -> Values:
    """Read a config file. Its paths are relative to it."""
    return anchored(flatten(read_toml(path)), path.parent)


def read_stored(path: Path) -> Values:
    """Read the config that a run has stored, whichever version stored it."""
    return as_stored(read_values(path), path.parent)


def read_config(path: Path) -> Values:
    """Read a user's file. Only a config that an earlier version stored has all the retired keys."""
    values = read_values(path)
    return as_stored(values) if values.keys() >= STOPPING_KEYS.keys() else values


def parse_assignments(assignments: Iterable[str]) -> Values:
    """Read `KEY=VALUE` pairs. A value is TOML, but text needs no quotes."""
    values: Values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
        _require_known(key)
        is_text = isinstance(DEFAULTS[key], str)
        try:
            value = tomllib.loads(f"value = {text if is_text else text.lower()}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        values[key] = text if is_text and not isinstance(value, str) else value
    return values


def _is_leaf(values: Values) -> bool:
    """LEAF's files name their clients."""
    name = str(values.get("dataset", DEFAULTS["dataset"]))
    folder = Path(str(values.get("data-dir") or name)).expanduser()
    return name not in BUILT_IN_DATASETS and bool(leaf_splits(folder))


def make_config(values: Mapping[str, Any]) -> Config:
    """Check settings and fill in the rest. Relative paths start from the working folder."""
    implied = IMPLIED_KEYS | STOPPING_KEYS.keys()
    values = {k: v for k, v in flatten(values).items() if not (k in implied and v == NOT_SET)}
    values = upgraded(values)  # Only now is the strategy known.
    for key in values:
        _require_known(key)
    preset = PRESETS.get(str(values.get("strategy", DEFAULTS["strategy"])), {})
    values = with_suited_training(values)
    if values.get("client-column") or _is_leaf(values):
        preset = {**preset, "partition": "column"}
    if values.get("fleet") in ("ideal", "square"):
        preset = {**preset, "latency-s": 0.0}
    if (folder := values.get("resume")) and (stored := Path(str(folder), "config.toml")).is_file():
        preset = preset | {key: v for key, v in read_stored(stored).items() if key in KEPT}
    values = anchored({"out-dir": DEFAULTS["out-dir"], **preset, **values}, Path.cwd())
    nested: dict[str, Any] = {}
    for key, value in values.items():
        topic, dot, name = key.rpartition(".")
        (nested.setdefault(topic, {}) if dot else nested)[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, each['loc']))} = {each['input']!r}: "
            + each["msg"].replace("Input should", "it should").removeprefix("Value error, ")
            for each in error.errors()
        )
        raise InputError("\n".join(problems)) from None


config_from_flower = make_config
"""A run config needs nothing more, as `FLOWER_DEFAULTS` marks the keys that were left alone."""


def require_files(config: Config) -> None:
    """Fail before anything slow is imported if the config names a file that is not there."""
    if config.tensorboard and not find_spec("tensorboard"):
        raise InputError('tensorboard: not installed; run pip install ".[tensorboard]"')
    for key, value in config.values().items():
        if key not in ("out-dir", "resume") and is_path(key, value) and not Path(value).exists():
            hint = suggestion(Path(value).name, NAMED_FLEETS) if key == "fleet" else ""
            raise InputError(f"{key}: {value} does not exist{hint}")
    if config.data_dir and config.dataset == "digits":
        raise InputError('data-dir is set, but dataset is "digits", which is built in; set dataset')
    if config.resume and not Path(config.resume).is_dir():
        raise InputError(f"resume: {config.resume} is not a run's folder")
