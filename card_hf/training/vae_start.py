"""What stage 1 makes of a corpus before its first step: the model, its linear start and its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor

from card_hf.commands.train.settings import TrainOptions
from card_hf.corpus.corpus import Corpus
from card_hf.data.spool import Selection
from card_hf.errors import InputError
from card_hf.features.extractor import TextFeatures
from card_hf.features.tables import ROWS_PER_CHUNK, spaced_sample
from card_hf.model.configuration_card import CardConfig
from card_hf.training.batches import IndexedColumn
from card_hf.training.methods import Method
from card_hf.vae import linear_start
from card_hf.vae.configuration import CardVAEConfig
from card_hf.vae.hsic import unbiased_dependence
from card_hf.vae.modeling import CardVAE


@dataclass(frozen=True)
class FeaturisedCorpus:
    """What a trainer makes of text. `card_hf.train` makes it once, for all its trainers."""

    corpus: Corpus
    texts: TextFeatures

    def columns(self, *, reads_tokens: bool, rows: Tensor | None = None) -> dict[str, IndexedColumn]:
        """For the texts at `rows`, or else for the trainable ones with their twins."""
        corpus, texts, partners = self.corpus, self.texts, None
        tables: dict[str, Any] = {"surrogates": corpus.values(), "features": texts.features}
        tables |= {"input_ids": texts.token_ids} if reads_tokens else {}
        tables |= {} if texts.decoder_ids is None else {"decoder_input_ids": texts.decoder_ids}
        size = corpus.stage_one_size
        tables = {
            name: each[:size] if isinstance(each, Tensor) else Selection(each, range(size))
            for name, each in tables.items()
        }
        if rows is None:
            rows, partners = (corpus.stage_one, None) if corpus.twins is None else corpus.twins.links(corpus.stage_one)
        columns = {name: IndexedColumn(table, rows) for name, table in tables.items()}
        if partners is not None:
            text_column = "input_ids" if reads_tokens else "features"
            columns[f"twin_{text_column}"] = IndexedColumn(tables[text_column], partners)
        return columns


def surrogate_sizes(corpus: Corpus) -> list[int]:
    if not corpus.surrogates:
        raise InputError(
            "Stage 1 needs a surrogate with a value, such as length. Padding, worthless answers and rewrites have "
            "none: give them to CardRewardTrainer."
        )
    return [surrogate.values.shape[1] for surrogate in corpus.surrogates]


def vae_config(
    extracted: CardConfig, given: FeaturisedCorpus, method: Method, sizes: Mapping[str, int | None]
) -> CardVAEConfig:
    """`extracted` describes the backbone. `sizes` are those of the latents, where the user chose them."""
    fields: dict[str, Any] = extracted.settings() | {"spurious_size": TrainOptions.spurious_size} | dict(method.config)
    fields["bias_free_size"] = min(fields["bias_free_size"], fields["feature_size"])
    fields |= {name: size for name, size in sizes.items() if size}
    if given.texts.decoder_ids is not None:
        fields["decoder_vocabulary"] = sorted({token for ids in given.texts.decoder_ids for token in ids.tolist()})
    return CardVAEConfig(**fields, surrogate_sizes=surrogate_sizes(given.corpus))


def start_linearly(vae: CardVAE, given: FeaturisedCorpus, *, erases: bool) -> linear_start.LinearSolution:
    features, positions, surrogates = given.texts.features, given.corpus.stage_one, given.corpus.values()
    encoder = vae.latent_encoder.cpu()
    encoder.standardize.fit(features[spaced_sample(positions)])
    chunks = ((encoder.prepare(features[rows]), surrogates[rows]) for rows in positions.split(ROWS_PER_CHUNK))
    solution = linear_start.solve(chunks, vae.config.bias_free_size, vae.config.spurious_size)
    if not erases:
        solution = replace(solution, bias_free=solution.components)
    # Eigenvectors can differ in sign between machines.
    shared: linear_start.LinearSolution = broadcast_object_list([solution])[0]
    vae.reconstructor.cpu()
    linear_start.start_from(vae, shared)
    return shared


@torch.no_grad()
def start_as_a_rotation(vae: CardVAE) -> None:
    """At random, and knowing nothing of S. A Gaussian matrix would all but lose some directions of the features."""
    means, log_variances = vae.latent_encoder.bias_free.output.weight.chunk(2)
    torch.nn.init.orthogonal_(means)
    log_variances.zero_()


def latent_figures(corpus: Corpus, z_c: Tensor) -> dict[str, float]:
    """By surrogate: how far its edits move z_c, in standard deviations, and z_c's normalised HSIC with it."""
    own, figures = z_c[: corpus.own_texts], {}
    spread = own.var(0, correction=0).mean().clamp(min=1e-12)
    for name in corpus.edits.surrogates:
        figures[f"{name} shift"] = float((corpus.edits.of(name).shifts(z_c).square().mean() / spread).sqrt())
    for each in corpus.surrogates if len(own) > 3 else ():
        figures[f"{each.name} dependence"] = float(unbiased_dependence(own, each.values[: len(own)]))
    return figures
