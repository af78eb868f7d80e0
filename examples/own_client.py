"""A client algorithm of your own: dtfl run --set client=examples.own_client:FedDyn"""

import numpy as np

from dtfl_flower import ClientAlgorithm, DeviceTurn, ServerTurn

ALPHA = 0.1


class FedDyn(ClientAlgorithm):
    """FedDyn (Acar et al., 2021) tilts each device's loss until its minimum is the fleet's.

    Every value here is a vector, with one number for each weight that is trained."""

    keeps = ("gradient",)  # On each device. It starts as zeros.
    proximal_mu = ALPHA

    def correction(self, turn: DeviceTurn) -> np.ndarray:
        """On a device, before training: what is added to the gradient in every step."""
        return -turn.state["gradient"]

    def finish(self, turn: DeviceTurn, trained: np.ndarray, steps: int) -> None:
        """On a device, after training. The change lasts only if the server uses the update."""
        turn.state["gradient"] -= ALPHA * (trained - turn.start)

    def aggregate(self, turn: ServerTurn) -> None:
        """On the server, whose state follows the mean of all devices' from the updates alone."""
        share = turn.examples / turn.all_examples
        turn.state["gradient"] -= ALPHA * share * (turn.model - turn.start)
        turn.model -= np.where(share > 0, turn.state["gradient"] / ALPHA, 0)
