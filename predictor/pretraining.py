"""Pre-training on the twins' rollouts, and the choice of a run's starting predictor."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from predictor.adam import Adam
from predictor.features import Floats32, encode
from predictor.model import Predictor
from predictor.settings import PredictorSettings
from twins.base.errors import InputError
from twins.base.storage import cached_arrays
from twins.base.streams import stream
from twins.forecast import Forecast, Outlook
from twins.radio import Uplink
from twins.rollouts import Trial, any_plans, log_uniform, rollouts
from twins.settings import HardwareSettings
from twins.work import Work

RECIPE = 4  # Part of the cache key: raise it when rollouts, features or training change.
WORLDS = 32
STEPS = 700
BATCH_SIZE = 256
PEAK_RATE = 0.012
REPLAY_SIZE = 2048


@dataclass(frozen=True)
class Task:
    """One run's work. The seven features cannot describe it, so they are pre-trained on it."""

    deadline_s: float
    uplink: Uplink
    options: tuple[dict[str, float], ...]
    """The fields of `Work` but the share, once for each pruning ratio."""
    delay_s: float = 0.0
    link_sensor: bool = True

    def sample_plans(self, rng: np.random.Generator, outlook: Outlook, _: Uplink) -> Forecast:
        count = len(outlook.devices)
        chosen = rng.integers(len(self.options), size=(count, 1))
        columns = {
            name: np.array([option[name] for option in self.options])[chosen]
            for name in self.options[0]
        }
        work = Work.of(**columns, share=log_uniform(rng, 0.002, 1, count))
        return Forecast.of(outlook, work, self.uplink, self.deadline_s)


def examples_of(
    trials: Iterable[Trial], feature_set: str, hardware: HardwareSettings
) -> tuple[Floats32, Floats32]:
    pairs = [(encode(t.forecast, feature_set, hardware).sequences(), t.finished) for t in trials]
    sequences, finished = zip(*pairs, strict=True)
    return np.concatenate(sequences), np.concatenate(finished).astype(np.float32)


def pretrain(
    feature_set: str,
    window: int,
    *,
    seed: int = 0,
    task: Task | None = None,
    worlds: int = WORLDS,
    steps: int = STEPS,
) -> Predictor:
    network = {"delay_s": task.delay_s, "link_sensor": task.link_sensor} if task else {}
    trials = rollouts(seed, worlds, window, task.sample_plans if task else any_plans, **network)
    sequences, finished = examples_of(trials, feature_set, HardwareSettings())
    return fit(Predictor.untrained(feature_set, window, seed), sequences, finished, seed, steps)


def fit(
    predictor: Predictor,
    sequences: Floats32,
    finished: Floats32,
    seed: int,
    steps: int = STEPS,
    peak_rate: float = PEAK_RATE,
) -> Predictor:
    """Train the network in place, and return the predictor with examples to replay."""
    predictor.network.fit_scale(torch.from_numpy(sequences))
    optimiser = Adam(predictor.network)
    rng = stream(seed, "pre-training")
    for step in range(steps):
        batch = rng.integers(len(finished), size=BATCH_SIZE)
        rate = peak_rate * min((step + 1) / 20, 1 - step / steps)
        optimiser.step(predictor.loss(sequences[batch], finished[batch]), rate)
    kept = rng.permutation(len(finished))[:REPLAY_SIZE]
    return replace(predictor, replay_sequences=sequences[kept], replay_finished=finished[kept])


def saved_predictor(settings: PredictorSettings) -> Predictor:
    predictor = Predictor.load(Path(settings.file))
    if (predictor.feature_set, predictor.window) != (settings.features, settings.window):
        raise InputError(
            f"predictor.file: {settings.file} needs predictor.features = "
            f'"{predictor.feature_set}" and predictor.window = {predictor.window}'
        )
    return predictor


def starting_predictor(
    settings: PredictorSettings, cache_dir: Path | None, task: Task | None = None
) -> Predictor:
    """Return the saved predictor that the settings name, or a pre-trained one."""
    if settings.file:
        return saved_predictor(settings)
    if not settings.pretrain:
        return Predictor.untrained(settings.features, settings.window)

    def build() -> Predictor:
        logging.getLogger("dtfl").info("Pre-training the predictor in the twins.")
        return pretrain(settings.features, settings.window, task=task)

    if cache_dir is None:
        return build()
    key = [RECIPE, settings.features, settings.window, task and asdict(task)]
    arrays = cached_arrays(cache_dir, "predictor", key, lambda: build().to_arrays())
    return Predictor.from_arrays(arrays, settings.features, settings.window)
