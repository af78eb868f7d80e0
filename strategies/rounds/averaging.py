"""A moving average of the global models, which is evaluated and saved in place of the newest."""

from strategies.aggregation.mean import as_type, precise
from strategies.planning.plan import RoundState
from strategies.rounds.part import Part
from twins.base.arrays import Arrays


class Averaging(Part):
    """Its span grows with the run, so one setting suits both few long rounds and many short ones.

    This is polynomial-decay averaging (Shamir and Zhang, 2013).
    """

    STATE = ("average", "count")

    def __init__(self, share: float) -> None:
        self._share = share
        self.average: Arrays = {}
        self.count = 0
        self._shown: tuple[Arrays | None, Arrays] = None, {}

    def stepped(self, start: Arrays, model: Arrays | None, state: RoundState) -> Arrays | None:
        if model is not None:
            weight = 2 / (2 + self._share * self.count)
            self.count += 1
            for name, values in model.items():
                if values.dtype.kind == "f":
                    newest = values.astype(precise(values.dtype))
                    before = self.average.get(name, newest)
                    self.average[name] = before + weight * (newest - before)
        return model

    def shown(self, model: Arrays) -> Arrays:
        """Return one object for one model, by which nodes are spared a second evaluation."""
        if self._shown[0] is not model:
            average = {name: as_type(own, model[name].dtype) for name, own in self.average.items()}
            self._shown = model, model | average
        return self._shown[1]
