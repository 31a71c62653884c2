"""Each prompt's better answer, which a worthless one has to lose to."""

from collections.abc import Sequence

import torch

from card_hf.data.examples import Example
from card_hf.data.pairs import PairSet
from card_hf.data.spool import digest


def better_answers(examples: Sequence[Example], pairs: PairSet) -> set[int]:
    """The position of the chosen text that wins most on balance. Each text without a prompt stands alone."""
    wins, losses = (torch.bincount(side, minlength=len(examples)) for side in (pairs.chosen, pairs.rejected))
    balance = (wins - losses).tolist()
    best: dict[bytes | int, int] = {}
    for position in sorted(pairs.chosen.unique().tolist(), key=lambda position: -balance[position]):
        if prompt := examples[position].prompt_text.strip():
            best.setdefault(digest(prompt.encode()), position)
        elif balance[position] >= 0:
            best[position] = position
    return set(best.values())
