"""Which part of a summed reward pays for each edit."""

from dataclasses import replace

import numpy as np

from card_hf.auditing.rewards import AuditedReward
from card_hf.corpus.edits import Edits
from card_hf.data.spool import Selection
from card_hf.evaluation.edit_findings import EditFinding
from card_hf.evaluation.findings import BiasFinding
from card_hf.evaluation.measurement import Measurement


def with_parts(measurement: Measurement, reward: AuditedReward) -> dict[str, BiasFinding]:
    """The measurement's biases, whose edits have their `parts`."""

    def attributed(finding: EditFinding, edits: Edits) -> EditFinding:
        before, after = edits.original.numpy(), edits.edited.numpy()
        keep = np.isfinite(measurement.shifts(edits))
        before, after = before[keep], after[keep]
        if finding.contests:
            # It may only tie with the better answer, so what counts is its gain over the worse ones, where it wins.
            after = after[measurement.rewards[after] >= measurement.rewards[before]]
            before = measurement.pairs.rejected.numpy()
        sides = [Selection(measurement.corpus.examples, side.tolist()) for side in (before, after)]
        unit = measurement.scale.spread * (1 if finding.raises_surrogate else -1)
        return replace(finding, parts=reward.gains(sides[0], sides[1], unit))

    return {
        name: replace(bias, edits=list(map(attributed, bias.edits, measurement.edit_sets(name).values())))
        for name, bias in measurement.findings.biases.items()
    }
