"""What stage 1 needs before its first step: a model, its rows, and its linear start."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, set_seed

from card_hf.biases.surrogate import EditKind
from card_hf.corpus.corpus import Corpus
from card_hf.data.examples import Example
from card_hf.data.spool import Selection, TokenSpool
from card_hf.errors import InputError, loading
from card_hf.features.tables import ROWS_PER_CHUNK, spaced_sample
from card_hf.model.backbones import loading_whole
from card_hf.model.modeling_card import CardPreTrainedModel, CardRewardModel
from card_hf.reporting.published import public_names
from card_hf.scoring.batching import map_batches, tokenize
from card_hf.training.methods import DECODER_TOKENS, Method
from card_hf.training.rows import Collator, Indexed, Rows, Table
from card_hf.training.texts import Featuriser, tokenizer_for
from card_hf.vae import linear_start
from card_hf.vae.configuration import CardVAEConfig
from card_hf.vae.hsic import unbiased_dependence
from card_hf.vae.modeling import CardVAE


def load_backbone(
    name: Any, tokenizer: PreTrainedTokenizerBase | None, dtype: str, **settings: Any
) -> tuple[CardPreTrainedModel, PreTrainedTokenizerBase]:
    """A saved `CardVAE`, or a backbone with its pooling and an idle head. `settings` are for `from_backbone`."""
    if not isinstance(name, str | os.PathLike):
        kind = type(name).__name__
        raise InputError(f"The model must be a name or a CardVAE, not a {kind}. See CardVAE.from_backbone.")
    with loading(name), loading_whole():
        model = AutoModel.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    tokenizer = tokenizer or tokenizer_for(os.fspath(name))
    if not isinstance(model, CardVAE):
        with loading(name):
            model = CardRewardModel.from_backbone(model, tokenizer, encoder_type="identity", **settings)
    return model, tokenizer


def new_vae(
    extractor: CardPreTrainedModel,
    method: Method,
    seed: int,
    *,
    backbone: PreTrainedModel | None = None,
    language_model: PreTrainedModel | None = None,
    **chosen: Any,
) -> CardVAE:
    """On `extractor`'s backbone or a copy of it. `chosen` are fields of its config, or None for the method's own."""
    fields = extractor.config.settings() | dict(method.config)
    fields["bias_free_size"] = min(fields["bias_free_size"], fields["feature_size"])
    fields |= {name: value for name, value in chosen.items() if value is not None}
    set_seed(seed)
    vae = CardVAE(CardVAEConfig(**fields), backbone or extractor.backbone, language_model)
    vae.head_seed = seed
    if language_model is not None:
        linear_start.start_as_a_rotation(vae)
    return vae


def surrogate_sizes(corpus: Corpus) -> list[int]:
    if not corpus.surrogates:
        raise InputError(
            "Stage 1 needs a surrogate with a value, such as length. Padding, worthless answers and rewrites have "
            "none: give them to CardRewardTrainer."
        )
    return [surrogate.values.shape[1] for surrogate in corpus.surrogates]


def decoder_ids(
    reader: Featuriser, examples: Sequence[Example], decoder: str, most: int = DECODER_TOKENS
) -> Sequence[Tensor]:
    """The last tokens of each text, in the token decoder's vocabulary."""
    with loading(decoder):
        tokenizer = AutoTokenizer.from_pretrained(decoder)
    return TokenSpool(ids[-most:] for ids in tokenize(tokenizer, map(reader.scorer.reader.text, examples)))


def stage_one_texts(corpus: Corpus) -> Sequence[Example]:
    """Those before the edits that only stage 2 reads."""
    return Selection(corpus.examples, range(corpus.stage_one_size))


def stage_one_rows(corpus: Corpus, tables: dict[str, Table], collator: Collator | None = None) -> Rows:
    """Each trainable text with its twin. `tables` has the arguments of `CardVAE.forward` for each text."""
    neutral = corpus.edits.of_kind(EditKind.NEUTRAL)
    ends = torch.cat([neutral.original, neutral.edited])
    # A text and its edit are each other's twin. A text without one is its own.
    alone = corpus.stage_one[~torch.isin(corpus.stage_one, ends)]
    texts, twins = torch.cat([ends, alone]), torch.cat([neutral.edited, neutral.original, alone])
    columns = {name: Indexed(table, texts) for name, table in {"surrogates": corpus.values(), **tables}.items()}
    if neutral:
        name = "input_ids" if "input_ids" in tables else "features"
        columns[f"twin_{name}"] = Indexed(tables[name], twins)
    return Rows(columns, collator)


def start_encoder(vae: CardVAE, rows: Rows, erased_share: float | None) -> None:
    """Fit the standardisation. With `erased_share`, also start from the linear solution with that much of S erased."""

    def features(positions: Tensor) -> Tensor:
        if "features" in rows.columns:
            return rows.column("features", positions.tolist())
        return map_batches(vae.eval().features, rows.column("input_ids", positions.tolist()), vae.device, vae.backbone)

    every, encoder = torch.arange(len(rows)), vae.latent_encoder
    encoder.standardize.fit(features(spaced_sample(every)))
    if erased_share is None:
        return
    chunks = (
        (
            encoder.prepare(features(own).to(vae.device)).cpu(),
            rows.column("surrogates", own.tolist()).view(len(own), -1),
        )
        for own in every.split(ROWS_PER_CHUNK)
    )
    solution = linear_start.solve(chunks, vae.config.bias_free_size, vae.config.spurious_size)
    solution = replace(solution, bias_free=solution.components.lerp(solution.bias_free, erased_share))
    # Eigenvectors can differ in sign between machines.
    linear_start.start_from(vae, broadcast_object_list([solution])[0])


def latent_figures(corpus: Corpus, z_c: Tensor) -> dict[str, float]:
    """By surrogate: how far its edits move z_c, in standard deviations, and z_c's normalised HSIC with it."""
    own, figures = z_c[: corpus.own_texts], {}
    spread = own.var(0, correction=0).mean().clamp(min=1e-12)
    # A log may be published.
    public = public_names(each.name for each in corpus.biases)
    for name in corpus.edits.surrogates:
        figures[f"{public[name]} shift"] = float((corpus.edits.of(name).shifts(z_c).square().mean() / spread).sqrt())
    for each in corpus.surrogates if len(own) > 3 else ():
        figures[f"{public[each.name]} dependence"] = float(unbiased_dependence(own, each.values[: len(own)]))
    return figures
