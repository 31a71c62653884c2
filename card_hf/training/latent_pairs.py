"""What stage 2 makes of a corpus: pairs of z_c, with their twins, their offsets and the edits' hinges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from card_hf.corpus.corpus import Corpus
from card_hf.features.tables import in_chunks
from card_hf.model.heads import RewardHead
from card_hf.model.modeling_card import CardRewardModel
from card_hf.training.batches import IndexedColumn
from card_hf.training.hinges import hinges_of
from card_hf.training.objective import Objective, fit_offsets
from card_hf.training.strength import Strength


def debiased_objective(corpus: Corpus, strength: Strength, *, uses_offsets: bool) -> Objective:
    pairs = corpus.augmented_pairs() if strength.uses_twins else corpus.train
    offsets = strength.offset_share * fit_offsets(corpus.surrogates, pairs, corpus.edits) if uses_offsets else None
    tied = [each.name for each in corpus.biases if each.is_tied]
    hinges = hinges_of(corpus.edits, tied, corpus.surrogates if uses_offsets else ())
    return Objective(f"strength-{strength.value:g}", pairs, offsets, hinges if strength.uses_twins else None)


@dataclass(frozen=True)
class LatentPairs:
    corpus: Corpus
    objective: Objective
    z_c: Tensor  # [examples, bias_free_size], without the edits that the objective has no use for

    @classmethod
    def of(cls, model: CardRewardModel, features: Tensor, corpus: Corpus, objective: Objective) -> "LatentPairs":
        features = features if objective.no_better else features[: corpus.stage_one_size]
        return cls(corpus, objective, latents_of(model, features))

    def training(self, token_ids: Sequence[Tensor] | None = None) -> dict[str, Tensor | IndexedColumn]:
        """The rows, as z_c or else as the given tokens."""
        return self.objective.columns(*((self.z_c, "z_c") if token_ids is None else (token_ids, "ids")))

    def validation(self, token_ids: Sequence[Tensor] | None = None) -> dict[str, Tensor | IndexedColumn]:
        return replace(self, objective=self.objective.for_validation(self.corpus)).training(token_ids)

    def rewards(self, head: RewardHead) -> Tensor:
        return in_chunks(head, self.z_c, head.calibration.mean.device)[:, 0]

    def calibrate(self, head: RewardHead) -> None:
        """On the training pairs' own texts, without their edits."""
        head.calibrate(self.rewards(head)[self.corpus.train.examples()])


def latents_of(model: CardRewardModel, features: Tensor) -> Tensor:
    return in_chunks(lambda chunk: model.encode(features=chunk).z_c, features, model.device)
