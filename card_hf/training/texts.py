"""From the rows and the surrogates that a trainer is given to its corpora, and from their texts to features."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from card_hf.auditing.discovery import Plan, plan_for
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import as_specs, columns_of, parse_request
from card_hf.biases.surrogate import FunctionSurrogate, Surrogate
from card_hf.checkpoints.loading import load_tokenizer
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.corpus.corpus import Corpus
from card_hf.data.examples import Example
from card_hf.data.options import READING_KEYWORDS, DataOptions, SplitOptions
from card_hf.data.preferences import Preferences, read_data
from card_hf.data.spool import Selection, digest
from card_hf.errors import InputError, loading
from card_hf.features.cache import CachedFeatures
from card_hf.features.shared_work import encode_examples
from card_hf.model.modeling_card import CardPreTrainedModel
from card_hf.scoring.batching import limit_batches
from card_hf.scoring.training_format import trained_scorer
from card_hf.scoring.vocabulary import check_vocabulary

# Each evaluation scores the edits of this many pairs.
AUDITED_PAIRS = 200


class DataWarning(UserWarning):
    """Rows or tokens that a trainer could not use, or biases that it found."""


@dataclass(frozen=True)
class TrainingTexts:
    data: Preferences
    plan: Plan
    options: DataOptions
    seed: int  # of the edits
    cache_dir: str | None
    purpose: Purpose = Purpose.TRAIN

    @classmethod
    def read(
        cls,
        dataset: Any,
        surrogate: Any,
        rewrites: Any,
        keywords: dict[str, Any],
        seed: int | None,
        *,
        is_amended: bool = True,
        **reading: Any,
    ) -> "TrainingTexts":
        """Nothing is held out. The `keywords` that say how to read are taken out of that dict."""
        if isinstance(dataset, TrainingTexts):
            return dataset
        options = DataOptions(**{name: keywords.pop(name) for name in READING_KEYWORDS if name in keywords})
        specs, seed = as_specs(surrogate or ()), SplitOptions.data_seed if seed is None else seed
        reading |= {"rewrites": rewrites, "reserved": columns_of(parse_request(specs)[0]), "name": "train_dataset"}
        if (trusted := keywords.pop("trusted", None)) is not None and not specs:
            raise InputError("trusted needs a surrogate, such as 'auto'.")
        data = read_data(dataset, options, seed=seed, validation_share=0, trusted=trusted, **reading)
        plan = plan_for(specs, data, seed, is_amended=is_amended) if specs or rewrites is not None else Plan([], [], [])
        warn_of([*data.notes, *plan.notes()])
        return cls(data, plan, options, seed, keywords.pop("cache_dir", None))

    @cached_property
    def surrogates(self) -> list[Surrogate]:
        return with_rewrites(self.plan.removed, self.data.rewrites)

    def for_stage_one(self) -> "TrainingTexts":
        """Stage 1 needs a surrogate with a value. If `auto` found none, it gets one that says nothing of the text."""
        if not self.plan.is_auto or any(each.is_measurable for each in self.surrogates):
            return self
        return replace(self, plan=replace(self.plan, removed=[*self.plan.removed, FunctionSurrogate(a_coin)]))

    def with_validation(self, dataset: Any, *, needs_labels: bool = True) -> "TrainingTexts":
        reading: dict[str, Any] = {"needs_labels": needs_labels, "reserved": columns_of(self.surrogates)}
        held_out = read_data(dataset, self.options, seed=self.seed, validation_share=1, name="eval_dataset", **reading)
        warn_of(f"eval_dataset: {note}" for note in held_out.notes)
        return replace(self, data=replace(self.data, validation=held_out.validation, has_own_validation=True))

    @cached_property
    def corpus(self) -> Corpus:
        return build_corpus(self.data, self.surrogates, self.purpose, self.seed, held=self.plan.held)

    @cached_property
    def audited(self) -> Corpus:
        """Some validation pairs, with edits in the audit's wordings."""
        sample = replace(self.data, train=(), unlabeled=()).with_at_most(AUDITED_PAIRS, self.seed)
        return build_corpus(sample, self.surrogates, Purpose.AUDIT, self.seed, held=self.plan.held)

    def check_vocabulary(self, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        return check_vocabulary(tokenizer, Selection(self.corpus.examples, range(self.corpus.own_texts)))


class Featuriser:
    """Texts as a CARD model reads them. It records how in the model's config, so that scoring reads them alike."""

    def __init__(
        self,
        model: CardPreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        texts: TrainingTexts,
        max_batch_tokens: int | None,
    ) -> None:
        limit_batches(model.require_backbone(), max_batch_tokens)
        self.scorer = trained_scorer(model.eval(), tokenizer or tokenizer_for(model), texts.corpus.examples)
        self.tokenizer, self.features = self.scorer.tokenizer, CachedFeatures.of(model, texts.cache_dir)
        self.notes = texts.check_vocabulary(self.tokenizer)
        warn_of(self.notes)

    def token_ids(self, examples: Sequence[Example]) -> Sequence[Tensor]:
        return encode_examples(self.scorer, examples)

    def features_of(self, examples: Sequence[Example]) -> Tensor:
        return self.features(self.token_ids(examples))


def a_coin(prompt: str, response: str) -> int:
    return digest(ascii(response).encode())[0] % 2


def name_of_model(model: Any) -> str:
    return model if isinstance(model, str) else model.config.name_or_path or getattr(model.config, "backbone_name", "")


def tokenizer_for(model: Any, trust_remote_code: bool = False, **options: Any) -> PreTrainedTokenizerBase:
    if (own := getattr(model, "tokenizer", None)) is not None:
        return own
    if not (name := name_of_model(model)):
        raise InputError("The model was not loaded by name, so its tokenizer is unknown. Pass it as processing_class.")
    with loading(name):
        return load_tokenizer(name, trust_remote_code=trust_remote_code, **options)


def refuse_without_text(surrogate: Any, rewrites: Any, keywords: Mapping[str, Any]) -> None:
    if surrogate or rewrites is not None or not keywords.keys().isdisjoint((*READING_KEYWORDS, "trusted")):
        raise InputError("A surrogate is measured on text, so train_dataset must hold the texts themselves.")


def warn_of(notes: Iterable[str]) -> None:
    """A trainer has no summary to put them in."""
    for note in notes:
        warnings.warn(note.removeprefix("Warning: "), DataWarning, stacklevel=1)
