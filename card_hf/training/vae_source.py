"""The model, the tokenizer and the features of a `CardVAETrainer` that is given text."""

import os
from collections.abc import Mapping

import torch
from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerBase, set_seed

from card_hf.corpus.corpus import Corpus
from card_hf.data.spool import Selection
from card_hf.data.templates import complete_tokenizer
from card_hf.errors import InputError, loading
from card_hf.features.cache import FeatureCache
from card_hf.features.extractor import FeatureExtractor, extract_features
from card_hf.model.modeling_card import CardPreTrainedModel
from card_hf.scoring.card_scorer import default_dtype
from card_hf.scoring.vocabulary import check_vocabulary, load_tokenizer
from card_hf.training.methods import METHODS
from card_hf.training.texts import TrainingTexts, warn_of
from card_hf.training.vae_start import FeaturisedCorpus, surrogate_sizes, vae_config
from card_hf.vae.modeling import CardVAE

Source = str | os.PathLike[str] | CardVAE


class TextSource:
    def __init__(
        self, model: Source, tokenizer: PreTrainedTokenizerBase | None, texts: TrainingTexts, device: torch.device
    ) -> None:
        corpus, self.texts, self.cache = texts.corpus, texts, FeatureCache(texts.options.cache_dir)
        surrogate_sizes(corpus)
        loaded = model if isinstance(model, CardVAE) else _load(model, default_dtype(device))
        self.tokenizer = tokenizer = complete_tokenizer(tokenizer or _tokenizer_of(loaded))
        self.reader: CardPreTrainedModel = loaded
        if not isinstance(loaded, CardVAE):
            self.reader = FeatureExtractor.from_backbone(loaded, tokenizer, encoder_type="identity")
        self.reader.to(device).eval()
        self.decoder_tokenizer = None
        if (decoder := getattr(self.reader.config, "language_model_config", None)) is not None:
            with loading(decoder.name_or_path):
                self.decoder_tokenizer = AutoTokenizer.from_pretrained(decoder.name_or_path)
        warn_of(check_vocabulary(tokenizer, Selection(corpus.examples, range(corpus.own_texts))))

    def featurised(self, corpus: Corpus) -> FeaturisedCorpus:
        decoding = self.decoder_tokenizer, self.texts.options.decoder_tokens
        return FeaturisedCorpus(
            corpus, extract_features(corpus.examples, self.reader, self.tokenizer, self.cache, *decoding)
        )

    def vae_for(self, given: FeaturisedCorpus, sizes: Mapping[str, int | None], seed: int) -> CardVAE:
        """The user's own, with a prior for these surrogates, or else a new one as `card_hf.train` would make it."""
        set_seed(seed)
        if isinstance(vae := self.reader, CardVAE):
            if any(sizes.values()):
                raise InputError("A CardVAE has its sizes already. Give them to CardVAE.from_backbone.")
            vae.expect_surrogates(surrogate_sizes(given.corpus))
        else:
            vae = CardVAE(vae_config(self.reader.config, given, METHODS["card"], sizes), self.reader.backbone)
        vae.head_seed = seed
        vae.config.training_summary = {"settings": {"surrogates": [each.name for each in given.corpus.surrogates]}}
        return vae


def new_vae(
    name: str | os.PathLike[str], tokenizer: PreTrainedTokenizerBase | None, sizes: Mapping[str, int | None]
) -> CardVAE:
    """For columns of tensors."""
    if isinstance(loaded := _load(name, "float32"), CardVAE):
        return loaded
    return CardVAE.from_backbone(loaded, tokenizer, **{name: size for name, size in sizes.items() if size})


def _load(name: str | os.PathLike[str], dtype: str) -> CardPreTrainedModel:
    """A saved `CardVAE`, or a backbone."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(
            f"The model must be a name or a CardVAE, not a {type(name).__name__}. See CardVAE.from_backbone."
        )
    with loading(name):
        model: CardPreTrainedModel = AutoModel.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    return model


def _tokenizer_of(model: CardPreTrainedModel) -> PreTrainedTokenizerBase:
    if (own := getattr(model, "tokenizer", None)) is not None:
        return own
    if not (name := model.name_or_path or model.config.backbone_name):
        raise InputError("The model was not loaded by name, so its tokenizer is unknown. Pass it as processing_class.")
    with loading(name):
        return load_tokenizer(name, trust_remote_code=False)
