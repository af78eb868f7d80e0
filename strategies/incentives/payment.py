"""Audits, reputation and payment, as pure functions of a round's participants."""

import numpy as np

from twins.base.arrays import Bools, Floats

SHARPNESS = 3
FLAGGED_BELOW = 0.8
PAID_DIGITS = 8


def cost_by_quality(reported: Floats, quality: Floats) -> Floats:
    """The paper's audit: true cost equals quality, at the round's median rate between the two."""
    rates = reported[quality > 0] / quality[quality > 0]
    return quality * (np.median(rates) if len(rates) else 0.0)


def candour(reported: Floats, audited: Floats, tolerance: float) -> Floats:
    """Return 1 for a report within tolerance, falling as it exceeds the audited cost."""
    allowed = (1 + tolerance) * audited
    return (
        np.divide(allowed, reported, np.ones(len(allowed)), where=reported > allowed) ** SHARPNESS
    )


def smoothed(reputation: Floats, rounds: Floats, newest: Floats, smoothing: float) -> Floats:
    """Average a device's first rounds equally, so that a newcomer has no credit to live off."""
    return reputation + np.maximum(smoothing, 1 / (rounds + 1)) * (newest - reputation)


def shares(weights: Floats, budget: float) -> Floats:
    return budget * weights / max(weights.sum(), 1e-300)


def ebflim(quality: Floats, reputation: Floats, honest: Bools, budget: float) -> Floats:
    """Share the budget by quality, cut each share by reputation, and give the honest the cuts."""
    earned = shares(quality, budget)
    kept = earned * reputation
    return kept + shares(kept * honest, (earned - kept).sum())


def rounded_down(payments: Floats, budget: float) -> Floats:
    """Keep the sum within the budget, in floats and in the ledger's digits."""
    unit = 10 ** (np.ceil(np.log10(budget)) - PAID_DIGITS)
    return np.floor(payments * (1 - 1e-12) / unit) * unit
