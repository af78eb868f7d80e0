"""What a run's figures cover, and whom and what it has left out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strategies.channels.channel import Channel
    from strategies.rounds.loop import RoundEnded

NEAR_ZERO = 0.1
MOST_NAMES = 1000


@dataclass
class Coverage:
    scouted: dict[str, bool] = field(default_factory=dict)
    """The devices whose scores have come, as a set that can be saved."""
    never_heard: list[str] = field(default_factory=list)
    never_heard_count: int = 0
    only_scored: list[str] = field(default_factory=list)
    only_scored_count: int = 0
    missing_nodes: int = 0
    weak_classes: dict[str, float] = field(default_factory=dict)
    evaluation: dict[str, Any] | None = None
    """Where nodes evaluate: the round, nodes and examples behind the last figure."""
    final: bool = False
    """That figure is of the newest model, and waited for every node."""

    STATE = ("scouted", "weak_classes", "evaluation", "final")

    def add(self, event: "RoundEnded", channel: "Channel", classes: Sequence[Any]) -> None:
        self.scouted.update(dict.fromkeys(map(channel.name, sorted(event.state.scored)), True))
        self.final = False
        if event.evaluation:
            self.add_evaluation(event.server_round, event.evaluation, channel, classes)

    def add_evaluation(
        self,
        server_round: int,
        scores: Mapping[str, Any],
        channel: "Channel",
        classes: Sequence[Any],
    ) -> None:
        counts = (scores.get(key, ()) for key in ("class_examples", "class_correct"))
        by_class = zip(classes, *counts, strict=False)
        self.weak_classes = {
            str(name): correct / examples
            for name, examples, correct in by_class
            if examples and correct <= NEAR_ZERO * examples
        }
        if devices := scores.get("devices"):
            self.final = bool(scores["final"])
            self.evaluation = {
                "round": server_round,
                "examples": sum(scores["device_examples"]),
                "nodes": sorted(map(channel.name, devices)),
                "left_out": sorted(map(channel.name, {*channel.roster().tolist()} - {*devices})),
            }

    def close(self, channel: "Channel", updated: Collection[str], expected: int) -> None:
        """Find the devices from which neither an update nor a score has come, or just scores.
        Of the `expected` nodes, some may never have given their names."""
        heard, roster = {*updated, *self.scouted}, channel.roster().tolist()
        unheard = (name for name in map(channel.name, roster) if name not in heard)
        self.never_heard = list(islice(unheard, MOST_NAMES))
        self.never_heard_count = len(roster) - len(heard)
        self.only_scored = sorted(heard.difference(updated))[:MOST_NAMES]
        self.only_scored_count = len(heard) - len(updated)
        self.missing_nodes = max(0, expected - len(roster))

    def summary(self) -> dict[str, Any]:
        return {
            "never_heard": self.never_heard,
            "never_heard_count": self.never_heard_count,
            "only_scored": self.only_scored,
            "only_scored_count": self.only_scored_count,
            "missing_nodes": self.missing_nodes,
            "weak_classes": self.weak_classes,
            **({"evaluation": self.evaluation} if self.evaluation else {}),
        }
