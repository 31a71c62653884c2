"""What a few careful labels decide: how much of each correlation goes, and whether the result is kept at all.

A cheap label follows the reward plus a multiple of each surrogate, and a trusted one the reward alone. That leaves one
number for each surrogate, so a hundred pairs suffice. Among a network's training rows they would only be memorised.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from card_hf.data.formats import PICKED, Pair
from card_hf.evaluation import intervals
from card_hf.evaluation.intervals import Array, Codes, Estimate

# Of a correlation. Real quality may go against a surrogate, so more than all of it can be right.
SHARES = np.linspace(0, 1.2, 13)
# Logits for a usual lead. The evidence is averaged over them, so a reward's scale does not count.
SHARPNESSES = 2.0 ** np.arange(-1, 4.5, 0.5)
WRONG_LABELS = 0.05
# How many times likelier the labels must be, for a share to leave its start and for a result to be refused.
TO_MOVE, TO_VETO = 4.0, 10.0
FOLDS = 10


@dataclass(frozen=True)
class Ruling:
    """Its accuracies count a tie as a half, and judge each pair by shares that were chosen without it."""

    shares: list[float]  # of each correlation, to remove
    is_vetoed: bool
    before: Estimate
    after: Estimate
    change: Estimate
    names: Sequence[str] = ("length",)  # of those correlations
    are_picked: bool = False  # for being hard, so the accuracies hold for no other pairs


def consult(
    source: Array, default: Array, moves: Array, groups: Codes, starts: Sequence[float] | None = None
) -> Ruling:
    """From leads, chosen less rejected, on the trusted pairs.

    Args:
        source: Those of the reward as it was, `[pairs]`.
        default: Those of the result with every correlation kept.
        moves: What removing each whole correlation adds to them, `[surrogates, pairs]`.
        starts: The shares to take where the evidence is weak. Default: 0.
    """
    start = np.zeros(len(moves)) if starts is None else np.array(starts, dtype=float)
    names, folds = np.unique(groups, return_inverse=True)
    if len(names) < FOLDS:
        # As with a single prompt. Each pair is then an observation.
        groups = folds = np.arange(len(source))
    held_out = np.zeros(len(source))
    for fold in np.unique(folds % FOLDS):
        own = folds % FOLDS == fold
        held_out[own] = default[own] + _shares(default[~own], moves[:, ~own], start) @ moves[:, own]
    shares = _shares(default, moves, start)
    result = default + shares @ moves
    old, new = np.heaviside([source, held_out], 0.5)
    before, after = (intervals.bounded(intervals.mean(wins, groups), 0.0) for wins in (old, new))
    change = intervals.bounded(intervals.mean(new - old, groups), -1.0)
    is_worse = change.value < 0 and (change.excludes_zero or _evidence(source) > _evidence(result) + np.log(TO_VETO))
    return Ruling(shares.tolist(), bool(is_worse), before, after, change)


def are_picked(pairs: Sequence[Pair]) -> bool:
    return any(pair.chosen.columns.get(PICKED) for pair in pairs)


def most_telling(kept: Array, removed: Array) -> Codes:
    """The pairs, from their leads with every correlation kept and with all removed. First come those that the two
    rank differently, each by the widest lead."""
    kept, removed = _in_usual_leads(kept), _in_usual_leads(removed)
    return np.argsort(np.sign(kept * removed) * np.minimum(abs(kept), abs(removed)), kind="stable")


def _shares(default: Array, moves: Array, start: Array) -> Array:
    """For each surrogate in turn, the posterior mean, if the labels speak against its start."""
    shares = start.copy()
    for row, move in enumerate(moves if len(default) else ()):
        now = default + shares @ moves
        evidence = _evidence(now + np.outer(SHARES - shares[row], move))
        if special.logsumexp(evidence, b=1 / len(SHARES)) > _evidence(now) + np.log(TO_MOVE):
            shares[row] = special.softmax(evidence) @ SHARES
    return shares


def _evidence(leads: Array) -> Array:
    """The log-likelihood under Bradley-Terry that the chosen sides win, from `[..., pairs]`."""
    chances = special.expit(_in_usual_leads(leads)[..., None, :] * SHARPNESSES[:, None])
    return special.logsumexp(np.log(WRONG_LABELS + (1 - 2 * WRONG_LABELS) * chances).sum(-1), axis=-1)


def _in_usual_leads(leads: Array) -> Array:
    return leads / np.maximum(np.abs(leads).mean(-1, keepdims=True), 1e-12)
