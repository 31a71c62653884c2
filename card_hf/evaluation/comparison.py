"""How two models differ on the same pairs and edits. Pairing cancels the noise that both owe to the texts."""

from dataclasses import dataclass

import numpy as np

from card_hf.corpus.edits import Edits
from card_hf.evaluation import intervals
from card_hf.evaluation.intervals import Estimate
from card_hf.evaluation.measurement import Measurement


@dataclass(frozen=True)
class Difference:
    """A model less its `baseline`. Each model's shifts are in its own standard deviations."""

    baseline: str
    accuracy: Estimate
    shifts: dict[str, list[Estimate]]  # by surrogate, in the order of its edits


def difference(model: Measurement, baseline: Measurement, baseline_name: str) -> Difference:
    def of_shifts(edits: Edits) -> Estimate:
        changes = model.shifts(edits) - baseline.shifts(edits)
        counted = np.isfinite(changes)
        return intervals.mean(changes[counted], model.groups[edits.original.numpy()][counted])

    shifts = {
        name: list(map(of_shifts, model.edit_sets(name).values())) if bias.edits else []
        for name, bias in model.findings.biases.items()
    }
    # Reward functions may apply to different rows.
    own, others = baseline.is_scored[model.is_scored], model.is_scored[baseline.is_scored]
    accuracy = intervals.bounded(intervals.mean(model.wins[own] - baseline.wins[others], model.pair_groups[own]), -1.0)
    return Difference(baseline_name, accuracy, shifts)
