"""A trained predictor: asks the network, and saves and loads it."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from predictor.features import FEATURES, Floats32, Inputs
from predictor.network import CompletionNetwork
from twins.base.arrays import Arrays, Floats
from twins.base.errors import InputError
from twins.base.storage import read_arrays, write_arrays

FORMAT_VERSION = 1
PLANS_AT_ONCE = 4096  # Keeps the intermediate tensors in the processor's cache.


@dataclass(frozen=True)
class Predictor:
    network: CompletionNetwork
    feature_set: str
    window: int
    replay_sequences: Floats32
    """Some of the pre-training examples, replayed so that fine-tuning does not forget them."""
    replay_finished: Floats32

    @classmethod
    def untrained(cls, feature_set: str, window: int, seed: int = 0) -> "Predictor":
        width = len(FEATURES[feature_set])
        with torch.random.fork_rng(devices=[]), ExitStack() as restore:
            # A user may have chosen another default for their own model.
            restore.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            torch.manual_seed(seed)
            network = CompletionNetwork(width)
        empty = np.zeros((0, window, width), np.float32)
        return cls(network, feature_set, window, empty, np.zeros(0, np.float32))

    @torch.inference_mode()
    def probabilities(self, inputs: Inputs) -> Floats:
        """Return the chance of finishing for [device, plan]."""
        devices = max(1, PLANS_AT_ONCE // inputs.last.shape[1])
        pieces = zip(
            torch.from_numpy(inputs.history).split(devices),
            torch.from_numpy(inputs.last).split(devices),
            strict=True,
        )
        logits = torch.cat([self.network.what_if(*piece)[0] for piece in pieces])
        return logits.double().sigmoid().numpy()

    def loss(self, sequences: Floats32, finished: Floats32) -> Tensor:
        return torch.nn.functional.binary_cross_entropy_with_logits(
            self.network(torch.from_numpy(sequences)), torch.from_numpy(finished)
        )

    def to_arrays(self) -> Arrays:
        weights = {name: value.numpy().copy() for name, value in self.network.state_dict().items()}
        return {
            **weights,
            "replay_sequences": self.replay_sequences,
            "replay_finished": self.replay_finished,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays, feature_set: str, window: int) -> "Predictor":
        network = cls.untrained(feature_set, window).network
        network.load_state_dict({name: torch.tensor(arrays[name]) for name in network.state_dict()})
        return cls(
            network, feature_set, window, arrays["replay_sequences"], arrays["replay_finished"]
        )

    def save(self, path: Path) -> None:
        details = {"feature_set": self.feature_set, "window": self.window}
        write_arrays(path, "predictor", FORMAT_VERSION, self.to_arrays(), details)

    @classmethod
    def load(cls, path: Path) -> "Predictor":
        arrays, details = read_arrays(path, "predictor", FORMAT_VERSION)
        # Only the replayed inputs may hold NaN, which marks a missing reading.
        if not all(np.isfinite(a).all() for key, a in arrays.items() if key != "replay_sequences"):
            raise InputError(f"{path}: the predictor holds NaN or infinite weights")
        try:
            return cls.from_arrays(arrays, details["feature_set"], details["window"])
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{path}: the predictor is incomplete ({error})") from error
