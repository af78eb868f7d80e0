"""SCAFFOLD (Karimireddy et al., 2020), with option II for the controls."""

from strategies.protocol.client_algorithm import ClientAlgorithm, DeviceTurn, ServerTurn, Vector
from twins.base.arrays import Arrays


class Scaffold(ClientAlgorithm):
    """A device's `control` (c_i) estimates its gradient, and the server's (c) that of the fleet.

    The server's weighs devices by their examples, as the model's mean does."""

    keeps = receives = ("control",)
    sends = ("change",)
    needs_plain_sgd = True

    def correction(self, turn: DeviceTurn) -> Vector:
        correction: Vector = turn.received["control"] - turn.state["control"]
        return correction

    def finish(self, turn: DeviceTurn, trained: Vector, steps: int) -> Arrays:
        change = (turn.start - trained) / (steps * turn.learning_rate) - turn.received["control"]
        turn.state["control"] += change
        return {"change": change}

    def aggregate(self, turn: ServerTurn) -> None:
        turn.state["total"] += turn.sums["change"]
        turn.state["control"] = turn.state["total"] / turn.all_examples
