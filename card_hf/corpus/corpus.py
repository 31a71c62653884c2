"""Everything that a job reads, as positions in one list of distinct examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from card_hf.biases.surrogate import EditKind, Surrogate
from card_hf.corpus.edits import Edits
from card_hf.corpus.surrogate_values import EncodedSurrogate
from card_hf.data.examples import Example
from card_hf.data.pairs import PairSet

# The folds: the validation texts, five that share the training texts, and the unlabelled texts.
VALIDATION, TRAINING_FOLDS, NEVER_HELD_OUT = 0, 5, 99


@dataclass(frozen=True)
class Corpus:
    """A mask, wherever one is asked for, has an entry for each example."""

    examples: Sequence[Example]  # the data's own, then their neutral edits, then the other edits
    own_texts: int
    pairs: PairSet
    is_validation: Tensor  # [pairs]
    pair_groups: Tensor  # [pairs], the code of each one's prompt or group
    groups: Tensor  # [examples]; an edited text is in its original's group and fold
    prompts: Tensor  # [examples]: a code that the responses to one prompt share. A group can hold several prompts.
    copies: Tensor  # [own texts]: how often each occurs among the unlabelled texts, and at least 1
    folds: Tensor  # [examples]
    rows: Tensor  # [examples]: the number of the row that a text or its original comes from, or 0 outside the pairs
    trainable: Tensor  # positions of the data's own texts that `train` may learn from
    edits: Edits
    stripped: Tensor  # [examples]: the position of the same text without what neutral edits can strip
    biases: Sequence[Surrogate]
    held: frozenset[str]  # those of them that are to stay as they are
    surrogates: list[EncodedSurrogate]  # the values of those that can be measured, and vary
    lengths: Tensor  # [examples]: the surrogate `length`, also where nobody named it
    controls: Tensor  # [examples, width]: what to hold equal when judging accuracy, such as length
    blind_spots: Mapping[str, str]  # by surrogate: why its edits cannot clear a model on this data
    is_audit: bool  # whether its edits have the audit's wordings, or else those that train
    has_labels: bool  # or else the sides of a pair are in no order
    is_log: bool  # then the labels are a reward's own rankings
    has_unlabeled: bool
    has_own_validation: bool

    @cached_property
    def train(self) -> PairSet:
        return self.pairs.select(~self.is_validation)

    @cached_property
    def validation(self) -> PairSet:
        return self.pairs.select(self.is_validation)

    @property
    def validation_groups(self) -> int:
        return len(self.pair_groups[self.is_validation].unique())

    @cached_property
    def stage_one(self) -> Tensor:
        """Positions of the trainable texts and their neutral edits."""
        return torch.cat([self.trainable, self.edits.of_kind(EditKind.NEUTRAL).edited]).unique()

    @property
    def stage_one_size(self) -> int:
        """How many examples come before the edits that are not neutral, which only stage 2 reads."""
        return max(self.own_texts, int(self.stage_one.max()) + 1)

    @property
    def without_twins(self) -> list[EncodedSurrogate]:
        """Where no neutral edit can show a bias, the correlation with its surrogate has to stand in."""
        have_twins = self.edits.of_kind(EditKind.NEUTRAL).surrogates
        return [surrogate for surrogate in self.surrogates if surrogate.name not in have_twins]

    @property
    def removed_correlations(self) -> list[EncodedSurrogate]:
        return [each for each in self.without_twins if each.name not in self.held]

    def weighed(self, *, with_length: bool) -> dict[str, Tensor]:
        """By name, the values of the surrogates whose correlation trusted pairs may decide on."""
        named = {each.name: each.values for each in self.removed_correlations}
        return ({"length": self.lengths[:, None]} if with_length else {}) | named

    def values(self) -> Tensor:
        """All surrogates side by side, `[examples, their total width]`."""
        return torch.cat([surrogate.values for surrogate in self.surrogates], dim=1)

    def own(self, mask: Tensor) -> Tensor:
        """Positions of the data's own texts within `mask`."""
        return mask[: self.own_texts].nonzero()[:, 0]

    def with_pairs(self, keep: Tensor) -> "Corpus":
        """With only the pairs where `keep`, `[pairs]`, is true."""
        pairs, groups = self.pairs.select(keep), self.pair_groups[keep]
        return replace(self, pairs=pairs, is_validation=self.is_validation[keep], pair_groups=groups)

    def within(self, mask: Tensor) -> "Corpus":
        """With only the pairs and edits whose texts are all in `mask`."""
        edits = self.edits.select(self.edits.are_within(mask))
        return replace(self.with_pairs(mask[self.pairs.chosen] & mask[self.pairs.rejected]), edits=edits)

    def stripped_pairs(self) -> PairSet:
        """Each pair without what neutral edits can strip. Its sides may then be the same text."""
        return PairSet(self.stripped[self.pairs.chosen], self.stripped[self.pairs.rejected], self.pairs.margin)
