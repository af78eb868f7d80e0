"""Puts an explanation into words."""

from collections.abc import Iterator

from dtfl_flower.explaining.explanation import Facts, Reason, Reasoning
from dtfl_flower.explaining.input_names import describe_input
from dtfl_flower.records.rows import CandidateRow, ClientRow

SHOWN_INPUTS = 6
BAR_WIDTH = 40
_NO_BAND = "the band did more good elsewhere, or left it no plan above the threshold"
_RANKING = "{eligible} of {polled} polled devices were eligible, for {places} places"
REASONS = {
    Reason.INVITED: "",
    Reason.EXPLORED: "It was below the threshold, and was explored so that it is not shut out.",
    Reason.BELOW_THRESHOLD: "Its chance of finishing was not above the threshold.",
    Reason.OUTRANKED: f"It was eligible but outranked: {_RANKING}.",
    Reason.NO_BAND: f"It was eligible and had a place, but {_NO_BAND}.",
    Reason.OUTRANKED_OR_NO_BAND: (
        f"It was eligible, but was outranked or found no room in the band: {_RANKING}."
    ),
    Reason.UNAVAILABLE: "It was offline, busy or without data, so it was not considered.",
    Reason.NOT_POLLED: "It was offline, busy, without data, or not in the sample that was polled.",
    Reason.NOT_RECORDED: (
        "It was unavailable or not chosen. `{strategy}` recorded no candidates in this round."
    ),
}
OUTCOMES = {
    "completed": "its update was used",
    "late": "no update came in time",
    "offline": "it went offline",
    "battery": "its battery ran out",
    "memory": "it lacked memory",
    "error": "it replied with an error",
    "rejected": "its update was rejected",
    "discarded": "the round closed without its update",
}
READINGS = {
    "link_mbps": "link {:.3g} Mbit/s",
    "snr_db": "signal-to-noise {:.3g} dB",
    "distance_m": "distance {:.0f} m",
    "cpu_load": "CPU load {:.0%}",
    "memory_load": "memory load {:.0%}",
    "battery": "battery {:.0%}",
}


class Explanation(Facts):
    """`str` puts it in words."""

    def __str__(self) -> str:
        return _in_words(self)


def _in_words(facts: Facts) -> str:
    verdict = f"{facts.device} was {'' if facts.invitation else 'not '}invited"
    reason = REASONS[facts.reason].format(
        eligible=facts.eligible,
        polled=facts.polled,
        places=facts.config.cohort_size,
        strategy=facts.config.strategy,
    )
    if facts.reason == Reason.INVITED and facts.state:
        reason = f"It was one of {facts.round.selected} chosen from {facts.eligible} eligible."
    lines = [f"{verdict} in round {facts.round.round}. {reason}".strip(), ""]
    lines += (f"{label:<9}{text}" for label, text in _details(facts))
    if facts.reasoning:
        lines += _reasoning(facts.reasoning)
    elif facts.state:
        lines += ["", f"What moved the chance cannot be said: {facts.no_reasoning}."]
    return "\n".join(lines)


def _details(facts: Facts) -> Iterator[tuple[str, str]]:
    state, sent, reasoning = facts.state, facts.invitation, facts.reasoning
    if state:
        yield "State", _readings(state)
        chance = f"{state.probability:.3f} with the {'plan sent' if sent else 'lightest plan'}"
        if sent and reasoning:
            chance += f", {reasoning.screening_probability:.3f} with the lightest"
        yield "Chance", f"{chance}; the threshold is {facts.config.twin.threshold}"
    elif sent and sent.probability is not None:
        yield "Chance", f"{sent.probability:.3f}"
    if sent or reasoning:
        yield "Plan" if sent else "Lightest", _plan(facts)
    if sent:
        yield "Outcome", _outcome(sent)
    row = facts.round
    counts = f"{row.selected} invited, {row.completed} completed"
    yield "Round", f"deadline {row.deadline_s:.3g} s, {counts}. {row.note}".strip()


def _readings(state: CandidateRow) -> str:
    values = state._asdict()
    known = [form.format(values[key]) for key, form in READINGS.items() if values[key] is not None]
    if state.charging is not None:
        known.append("charging" if state.charging else "not charging")
    return ", ".join(known) or "no readings"


def _plan(facts: Facts) -> str:
    asked = facts.reasoning and facts.reasoning.question
    plan = facts.invitation or asked
    assert plan
    parts = [f"{plan.pruning_ratio:.0%} pruned" if plan.pruning_ratio else "the whole model"]
    if asked:
        parts.append(_steps(asked.local_steps))
    if facts.config.uplink == "shared" and plan.bandwidth_share is not None:
        parts.append(f"{plan.bandwidth_share:.1%} of the band")
    return ", ".join(parts)


def _steps(count: int) -> str:
    return f"{count:.0f} step{'' if count == 1 else 's'}"


def _outcome(sent: ClientRow) -> str:
    text = f"{sent.outcome}: {OUTCOMES[sent.outcome]}"
    if sent.outcome == "completed" and sent.duration_s is not None:
        steps = f"{_steps(sent.local_steps)} in " if sent.local_steps else ""
        text += f" ({steps}{sent.duration_s:.3g} s)"
    return text


def _reasoning(reasoning: Reasoning) -> Iterator[str]:
    yield f"\nWhat moved the chance from the {reasoning.average_probability:.3f} of average inputs:"
    shares = list(reasoning.attribution.items())
    for name, share in shares[:SHOWN_INPUTS]:
        yield f"  {share:+.3f}  {describe_input(name, reasoning.inputs[name])}"
    yield f"  {sum(share for _, share in shares[SHOWN_INPUTS:]):+.3f}  All the others"
    yield "\nAttention over its history:"
    for age, weight in reversed(list(enumerate(reversed(reasoning.attention)))):
        label = f"{age} back" if age else "newest"
        yield f"  {label:>7} {weight:4.0%} {'#' * round(weight * BAR_WIDTH)}".rstrip()
