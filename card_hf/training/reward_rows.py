"""From text to the rows of `CardRewardTrainer`: for the head of a CARD model, or for a classifier that learns whole."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from card_hf.biases.surrogate import EditKind
from card_hf.corpus.corpus import Corpus
from card_hf.data.spool import Selection
from card_hf.errors import InputError
from card_hf.evaluation.measurement import Measurement
from card_hf.features.cache import FeatureCache
from card_hf.features.extractor import TextFeatures, extract_features
from card_hf.features.shared_work import encode_examples
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.training.batches import Audit, BatchedRows, Collator, IndexedColumn
from card_hf.training.edited_pairs import EditedPairs
from card_hf.training.hinges import Hinges, hinges_of
from card_hf.training.latent_pairs import LatentPairs, debiased_objective, latents_of
from card_hf.training.objective import Objective
from card_hf.training.strength import Strength
from card_hf.training.texts import TrainingTexts, warn_of
from card_hf.wording import counted

# A batch has few edits, and at full weight their hinges jolt a model about more than they teach it.
EDIT_WEIGHT = 0.3


class RewardRows(ABC):
    collator: Collator | None

    @abstractmethod
    def training(self, corpus: Corpus) -> BatchedRows: ...

    @abstractmethod
    def validation(self, corpus: Corpus) -> dict[str, Any]:
        """The columns of its validation pairs, with what the loss needs for their offsets."""

    @abstractmethod
    def table(self, corpus: Corpus) -> tuple[Tensor | Sequence[Tensor], str]:
        """What the model reads for each example, and what columns of that are called."""

    def evaluation(self, texts: TrainingTexts) -> BatchedRows:
        rows = self.batched(self.validation(texts.corpus))
        if texts.surrogates:
            (table, name), count = self.table(texts.audited), len(texts.audited.examples)
            sides = torch.arange(count + count % 2).clamp(max=count - 1).view(-1, 2).T
            columns = {
                f"chosen_{name}": IndexedColumn(table, sides[0]),
                f"rejected_{name}": IndexedColumn(table, sides[1]),
            }
            rows.audit = Audit(self.batched(columns), partial(_reward_figures, texts.audited))
        return rows

    def batched(self, columns: dict[str, Any]) -> BatchedRows:
        return BatchedRows(columns, list(columns), self.collator)


class HeadRows(RewardRows):
    """The backbone reads each text once, through the feature cache. With a collator it reads them in every step."""

    pairs: LatentPairs  # those that it trains on

    def __init__(
        self,
        model: CardRewardModel,
        tokenizer: PreTrainedTokenizerBase,
        strength: float,
        cache: FeatureCache,
        collator: Collator | None,
    ) -> None:
        self.model, self.tokenizer, self.cache, self.collator = model, tokenizer, cache, collator
        self.strength = Strength(strength, is_adjustable=True)

    def training(self, corpus: Corpus) -> BatchedRows:
        self.pairs, self._token_ids = self._pairs(corpus)
        return self.batched(self.pairs.training(self._token_ids))

    def validation(self, corpus: Corpus) -> dict[str, Any]:
        pairs, token_ids = (self.pairs, self._token_ids) if corpus is self.pairs.corpus else self._pairs(corpus)
        return pairs.validation(token_ids)

    def table(self, corpus: Corpus) -> tuple[Tensor | Sequence[Tensor], str]:
        texts = self._features(corpus)
        return (texts.token_ids, "ids") if self.collator else (latents_of(self.model, texts.features), "z_c")

    def _features(self, corpus: Corpus) -> TextFeatures:
        return extract_features(corpus.examples, self.model, self.tokenizer, self.cache)

    def _pairs(self, corpus: Corpus) -> tuple[LatentPairs, Sequence[Tensor] | None]:
        objective = debiased_objective(corpus, self.strength, uses_offsets=bool(corpus.surrogates))
        texts = self._features(corpus)
        return LatentPairs.of(self.model, texts.features, corpus, objective), texts.token_ids if self.collator else None


class ClassifierRows(RewardRows):
    """Pairs and edits with a text of more than `max_length` tokens are left out, as by TRL. `notes` says how many."""

    collator: Collator

    def __init__(self, scorer: ClassifierScorer, strength: float, max_length: int | None, collator: Collator) -> None:
        self.scorer, self.strength, self.max_length, self.collator = scorer, strength, max_length, collator
        self.notes: list[str] = []

    def training(self, corpus: Corpus) -> BatchedRows:
        self.notes += check_vocabulary(self.scorer.tokenizer, Selection(corpus.examples, range(corpus.own_texts)))
        kept, token_ids = self._fitted = self._fitting(corpus)
        self._trained = corpus
        if skipped := len(corpus.train) - len(kept.train):
            self.notes.append(f"Warning: left out {counted(skipped, 'training pair')} over {self.max_length} tokens.")
        if cut := self.scorer.cut_text_count:
            self.notes.append(f"Warning: cut the start off {counted(cut, 'text')} beyond the model's window.")
        warn_of(self.notes)
        hinges, stripped = None, torch.arange(len(token_ids))
        if self.strength and (found := hinges_of(kept.edits, kept.edits.surrogates)):
            hinges = Hinges(found.pairs, self.strength * EDIT_WEIGHT * found.weights)
            strips = kept.edits.where(lambda each: each.kind is EditKind.NEUTRAL and not each.raises)
            stripped[strips.original] = strips.edited
        objective = Objective("classifier", kept.train, None, hinges)
        return EditedPairs(objective, token_ids, _values(corpus), stripped, self.collator)

    def validation(self, corpus: Corpus) -> dict[str, Any]:
        kept, token_ids = self._fitted if corpus is self._trained else self._fitting(corpus)
        sides = torch.stack([kept.validation.chosen, kept.validation.rejected], dim=1)
        columns = Objective("classifier", kept.validation).columns(token_ids, "ids")
        return columns | {"values": IndexedColumn(_values(corpus), sides)}

    def table(self, corpus: Corpus) -> tuple[Sequence[Tensor], str]:
        return encode_examples(self.scorer, corpus.examples), "ids"

    def _fitting(self, corpus: Corpus) -> tuple[Corpus, Sequence[Tensor]]:
        token_ids, _ = self.table(corpus)
        kept = corpus.within(torch.tensor(list(map(len, token_ids))) <= (self.max_length or torch.inf))
        if not kept.train or (corpus.validation and not kept.validation):
            part = "validation" if kept.train else "training"
            raise InputError(f"Every {part} pair has a text of more than {self.max_length} tokens. Raise max_length.")
        return kept, token_ids


def _values(corpus: Corpus) -> Tensor:
    return corpus.values() if corpus.surrogates else torch.zeros(len(corpus.examples), 0)


def _reward_figures(corpus: Corpus, rewards: Tensor) -> dict[str, float]:
    """By surrogate, as an audit finds them: the worst edit's shift in standard deviations, and the correlation."""
    figures = {}
    for name, bias in Measurement(rewards.flatten()[: len(corpus.examples)], corpus).findings.biases.items():
        if (bias.edits or bias.groups) and bias.size is not None:
            figures[f"{name} shift"] = bias.size
        if bias.dependence is not None:
            figures[f"{name} correlation"] = bias.dependence.value
    return figures
