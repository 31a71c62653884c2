"""A backbone with its tokenizer, and what it makes of a corpus's texts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoModel, PreTrainedModel, PreTrainedTokenizerBase

from card_hf.data.examples import Example
from card_hf.data.templates import complete_tokenizer
from card_hf.errors import loading
from card_hf.features.cache import FeatureCache
from card_hf.features.shared_work import encode_examples
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardPreTrainedModel, CardRewardModel
from card_hf.scoring.batching import limit_batches
from card_hf.scoring.card_scorer import CardScorer, default_dtype
from card_hf.scoring.tokens import tokenize
from card_hf.scoring.training_format import blank_token_ids, trained_scorer
from card_hf.scoring.vocabulary import load_tokenizer
from card_hf.training.stages import RunSettings

GUARD = "all"


class FeatureExtractor(CardPreTrainedModel):
    """A frozen backbone and its pooling, with no head."""

    def __init__(self, config: CardConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config, backbone)
        self.post_init()
        self.freeze()


@dataclass(frozen=True)
class TextFeatures:
    """Each has an entry for every example of a corpus."""

    token_ids: Sequence[Tensor]
    features: Tensor  # [examples, feature_size]
    decoder_ids: Sequence[Tensor] | None = None  # in the token decoder's vocabulary


def load_extractor(run: RunSettings, device: torch.device) -> tuple[FeatureExtractor, PreTrainedTokenizerBase]:
    options, name = run.options, str(run.options.backbone or run.method.backbone)
    with loading(name):
        backbone = AutoModel.from_pretrained(
            name, dtype=options.dtype or default_dtype(device), trust_remote_code=False
        )
        tokenizer = complete_tokenizer(load_tokenizer(name, trust_remote_code=False))
        layers = {field: value for field, value in run.method.config.items() if field == "feature_layers"}
        extractor = FeatureExtractor.from_backbone(
            backbone.to(device), tokenizer, max_length=options.max_length, encoder_type="identity", **layers
        )
    limit_batches(extractor.require_backbone(), options.max_batch_tokens)
    return extractor.to(device), tokenizer


def extract_features(
    examples: Sequence[Example],
    extractor: CardPreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    cache: FeatureCache,
    decoder_tokenizer: PreTrainedTokenizerBase | None = None,
    decoder_tokens: int = 0,
) -> TextFeatures:
    """The texts are read as `guarded` models read them. A decoder gets their last `decoder_tokens`, or with 0 all."""
    scorer = trained_scorer(extractor, tokenizer, examples)
    token_ids, decoder_ids = encode_examples(scorer, examples), None
    if decoder_tokenizer is not None:
        decoder_ids = [ids[-decoder_tokens:] for ids in tokenize(decoder_tokenizer, map(scorer.reader.text, examples))]
    return TextFeatures(token_ids, cache.features(extractor, token_ids).features, decoder_ids)


def guarded(model: CardRewardModel, tokenizer: PreTrainedTokenizerBase) -> CardScorer:
    """The scorer of a model that was trained on these features. Its `forward` ignores trailing white space too."""
    model.config.response_guard = GUARD
    model.config.trailing_token_ids = sorted({*model.config.trailing_token_ids, *blank_token_ids(tokenizer)})
    return CardScorer(model, tokenizer)
