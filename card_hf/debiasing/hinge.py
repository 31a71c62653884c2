"""The further change ε to a linear head under which "no better" edits stop gaining. It minimises

    ε' stiffness ε + ridge |ε|² + TIE E[max(shift, 0)²]

Some models tell padding from quality only in directions in which texts hardly vary. A small ridge reaches those, but
carries less well to new prompts, so it is taken only where it does far better.
"""

import torch
from torch import Tensor

from card_hf.corpus.edits import Edits
from card_hf.debiasing.moments import Table, moments
from card_hf.features.tables import ROWS_PER_CHUNK

TIE = 20.0
# The last is what rounding the features to bfloat16 would cost.
RIDGES = (0.5, 0.01, 2**-16)
FAR_BETTER = 4.0
# With fewer edits than this for each feature, a small ridge would do better just by learning them by heart.
EDITS_PER_FEATURE = 3
MOST_ROUNDS, SETTLED_SHARE = 8, 0.02


def without_gains(
    table: Table, edit_sets: Edits, start: Tensor, stiffness: Tensor, norm: Tensor
) -> tuple[Tensor, Tensor]:
    """δ, from `start`, and the quadratic form of the edits that hold it in place. Every surrogate weighs the same."""
    width = len(start)
    if not edit_sets:
        return start, torch.zeros_like(stiffness)
    links = [(own.edited, own.original) for own in map(edit_sets.of, edit_sets.surrogates)]

    def shifts_under(change: Tensor) -> list[Tensor]:
        weights = torch.cat([change, change.new_ones(1)])
        chunks = (zip(*(side.split(ROWS_PER_CHUNK) for side in link), strict=True) for link in links)
        return [torch.cat([(table(a) - table(b))[:, : width + 1] @ weights for a, b in own]) for own in chunks]

    found, shifts = [], shifts_under(start[:, -1])
    for ridge in RIDGES if sum(len(edited) for edited, _ in links) >= EDITS_PER_FEATURE * width else RIDGES[:1]:
        # Newton's method: the edits that gain now are tied exactly, until they stay the same.
        for _ in range(MOST_ROUNDS):
            gains, form = [own > 0 for own in shifts], stiffness.new_zeros(width, width + 1)
            for flags, (edited, original) in zip(gains, links, strict=True):
                if flags.any():
                    form += (
                        TIE
                        * flags.double().mean()
                        * moments(table, edited[flags], original[flags])[1][:width, : width + 1]
                    )
            step = -torch.linalg.solve(stiffness + ridge * norm + form[:, :width], form + form[:, :width] @ start)
            shifts = shifts_under((start + step)[:, -1])
            if (torch.cat(gains) != (torch.cat(shifts) > 0)).double().mean() < SETTLED_SHARE:
                break
        cost = step[:, -1] @ stiffness @ step[:, -1] + TIE * sum(own.relu().square().mean() for own in shifts)
        found.append((float(cost), start + step, form[:, :width]))
    lowest = min(cost for cost, _, _ in found)
    return next((change, form) for cost, change, form in found if cost <= FAR_BETTER * lowest)
