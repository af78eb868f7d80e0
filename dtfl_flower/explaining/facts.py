"""Gathers what a run's folder holds on one device in one round."""

import difflib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from dtfl_flower.config.schema import Config, make_config
from dtfl_flower.explaining.explanation import Reason, Reasoning
from dtfl_flower.explaining.words import Explanation
from dtfl_flower.records.folder import Run
from dtfl_flower.records.rows import CandidateRow, ClientRow, RoundRow
from twins.base.errors import InputError

Row = TypeVar("Row", RoundRow, ClientRow, CandidateRow)
TOLERANCE = 1e-4
"""How far another processor's rounding may move a probability."""


def explain(run: Run | str | os.PathLike[str], device: str, server_round: int) -> Explanation:
    """Say why a device was or was not invited. The run may be unfinished, or still going."""
    run = Run(run.folder if isinstance(run, Run) else Path(run))  # Not its cached tables.
    if not (run.folder / "rounds.csv").is_file():
        raise InputError(f"{run.folder} is not a run's folder: it has no rounds.csv")
    config = make_config(run.config)
    rounds = _rows(run.rounds, RoundRow, server_round)
    if not rounds:
        held = f"rounds 1 to {len(run.rounds)}" if len(run.rounds) else "no rounds yet"
        raise InputError(f"there is no round {server_round}: {run.folder} has {held}")
    _require_known(run, config, device)
    polled = _rows(run.candidates, CandidateRow, server_round)
    invited = _rows(run.clients, ClientRow, server_round)
    state = next((row for row in polled if row.device == device), None)
    invitation = next((row for row in invited if row.device == device), None)
    reasoning, no_reasoning = None, ""
    try:
        reasoning = _reasoning(run, config, state) if state else None
    except InputError as error:
        no_reasoning = str(error)
    if invitation:
        reason = Reason.EXPLORED if invitation.explored else Reason.INVITED
    elif state:
        reason = _why_passed_over(state, reasoning, full=len(invited) >= config.cohort_size)
    else:
        reason = _why_absent(config) if polled else Reason.NOT_RECORDED
    counts = len(polled), sum(row.eligible for row in polled)
    return Explanation(
        device, config, rounds[0], reason, state, invitation, *counts, reasoning, no_reasoning
    )


def _rows(table: pd.DataFrame, kind: type[Row], server_round: int) -> list[Row]:
    # An earlier version's table may lack the last columns, which have defaults.
    columns = [name for name in kind._fields if name in table or name not in kind._field_defaults]
    try:
        part = table.loc[table["round"] == server_round, columns]
    except KeyError as error:
        raise InputError(f"a table of the run lacks a column: {error}") from error
    rows: list[Any] = [[None if pd.isna(v) else v for v in row] for row in part.to_numpy(object)]
    return [kind(*row) for row in rows]


def _require_known(run: Run, config: Config, device: str) -> None:
    names = {*run.clients.device, *run.candidates.device}
    if device not in names:
        with suppress(InputError, OSError):  # A fleet file may have moved since.
            if config.fleet == "real":
                names.update(run.telemetry.device)
            else:
                from dtfl_flower.experiment import Experiment

                names.update(Experiment(config).fleet.names)
    if device not in names:
        hint = f" Its names are like {min(names)!r}." if names else ""
        if close := difflib.get_close_matches(device, names, n=1, cutoff=0.5):
            hint = f" Did you mean {close[0]!r}?"
        raise InputError(f"{run.folder} knows no device {device!r}.{hint}")


def _why_absent(config: Config) -> Reason:
    polls_all = config.fleet != "real" and config.num_clients <= config.twin.candidates
    return Reason.UNAVAILABLE if polls_all else Reason.NOT_POLLED


def _why_passed_over(state: CandidateRow, reasoning: Reasoning | None, full: bool) -> Reason:
    if not state.eligible:
        return Reason.BELOW_THRESHOLD
    if reasoning:
        return Reason.NO_BAND if reasoning.question.placed else Reason.OUTRANKED
    return Reason.OUTRANKED if full else Reason.OUTRANKED_OR_NO_BAND


def _reasoning(run: Run, config: Config, state: CandidateRow) -> Reasoning:
    # These import torch, which the records alone do not need.
    from dtfl_flower.records.evidence import read_evidence
    from predictor.evaluation import attribute, average_probability, inspect

    kept = config.predictor.explain_rounds
    predictor, questions = read_evidence(run.folder, kept, state.round, state.device)
    answers = [inspect(predictor, question.sequence) for question in questions]
    if not answers or not abs(answers[-1][0] - state.probability) <= TOLERANCE:
        raise InputError("the evidence does not give the recorded probability")
    question, (probability, attention) = questions[-1], answers[-1]
    shares = attribute(predictor, question.sequence)
    return Reasoning(
        question=question,
        probability=probability,
        screening_probability=answers[0][0],
        average_probability=average_probability(predictor),
        attribution=dict(sorted(shares.items(), key=lambda item: -abs(item[1]))),
        inputs=dict(zip(shares, question.sequence[-1].tolist(), strict=True)),
        attention=attention,
    )
