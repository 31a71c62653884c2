"""What a reward owes the edits, as pairs whose second side must not score above the first."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from card_hf.biases.surrogate import EditKind
from card_hf.corpus.edits import Edits
from card_hf.corpus.surrogate_values import EncodedSurrogate
from card_hf.data.pairs import PairSet

# In logits. An edit that only just fails to gain would let its unseen relatives gain half of the time.
NO_BETTER_MARGIN = 0.1
# A worthless answer is to lose as clearly as a plainly wrong one.
WORTHLESS_MARGIN = 1.0
# An offset and "no better" edits both push the reward against `length`, and at full weight the two overshoot.
OFFSET_BESIDE_EDITS, EDITS_BESIDE_OFFSET = 0.5, 0.3


class Hinges(NamedTuple):
    pairs: PairSet  # whose rejected side must not score above the chosen one
    weights: Tensor  # [pairs]


def hinges_of(edits: Edits, tied: Sequence[str], with_offset: Sequence[EncodedSurrogate] = ()) -> Hinges | None:
    """The "no better" edits, the worthless answers, and the neutral edits of the `tied` surrogates in both orders."""
    worse, shared = edits.of_kind(EditKind.NO_BETTER), {each.name for each in with_offset}
    parts = [PairSet(worse.original, worse.edited, torch.full((len(worse),), NO_BETTER_MARGIN))]
    worthless = edits.of_kind(EditKind.WORTHLESS)
    parts.append(PairSet(worthless.original, worthless.edited, torch.full((len(worthless),), WORTHLESS_MARGIN)))
    for twins in map(edits.of_kind(EditKind.NEUTRAL).of, tied):
        links = torch.stack([twins.original, twins.edited], dim=1)
        parts.append(PairSet(links.flatten(), links.flip(1).flatten(), torch.zeros(links.numel())))
    pairs = PairSet.joined(parts)
    weights = torch.ones(len(pairs))
    weights[: len(worse)][worse.are(lambda each: each.surrogate in shared)] = EDITS_BESIDE_OFFSET
    return Hinges(pairs, weights) if pairs else None
