"""Fine-tuning on the outcomes of real rounds."""

import numpy as np

from predictor.adam import Adam
from predictor.features import Floats32
from predictor.model import Predictor
from twins.base.arrays import Bools
from twins.base.streams import stream

CAPACITY = 4096
STEPS_PER_ROUND = 2
BATCH_SIZE = 128
LEARNING_RATE = 1.5e-3
LARGEST_REAL_SHARE = 0.6


class OnlineLearner:
    """Mixes recent real outcomes with replayed rollouts.

    Real labels exist only for invited devices, so the replay keeps what was learnt about plans
    that are never tried.
    """

    STATE = ("sequences", "finished", "optimiser")

    def __init__(self, predictor: Predictor, seed: int) -> None:
        self.predictor, self._seed = predictor, seed
        self.optimiser = Adam(predictor.network)
        self.sequences = predictor.replay_sequences[:0]
        self.finished = predictor.replay_finished[:0]

    def learn(self, server_round: int, sequences: Floats32, finished: Bools) -> None:
        self.sequences = np.concatenate([self.sequences, sequences])[-CAPACITY:]
        self.finished = np.concatenate([self.finished, finished], dtype=np.float32)[-CAPACITY:]

        predictor, stored = self.predictor, len(self.finished)
        replayable = len(predictor.replay_finished)
        # A handful of outcomes must not fill the batch, or the network would learn them by heart.
        real_count = int(min(BATCH_SIZE * LARGEST_REAL_SHARE, stored / 4 + 1))
        replay_count = BATCH_SIZE - real_count if replayable else 0
        rng = stream(self._seed, "fine-tuning", server_round)
        for _ in range(STEPS_PER_ROUND):
            real = rng.integers(stored, size=real_count if replayable else BATCH_SIZE)
            replayed = rng.integers(max(replayable, 1), size=replay_count)
            loss = predictor.loss(
                np.concatenate([self.sequences[real], predictor.replay_sequences[replayed]]),
                np.concatenate([self.finished[real], predictor.replay_finished[replayed]]),
            )
            self.optimiser.step(loss, LEARNING_RATE)
