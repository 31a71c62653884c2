"""From preference rows to a saved, debiased reward model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accelerate import PartialState
from transformers import PreTrainedModel

from card_hf.biases.specs import SurrogateSpec, as_specs
from card_hf.commands.job import started
from card_hf.commands.train.card_model import train_card_model
from card_hf.commands.train.classifier import train_classifier
from card_hf.commands.train.settings import TrainOptions
from card_hf.data.files import DataSource
from card_hf.reporting.report import AuditReport
from card_hf.reporting.summary import Summary
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.vae.modeling import CardVAE


@dataclass(frozen=True)
class TrainResult:
    scorer: ModelScorer  # a `CardScorer`, unless the architecture was kept
    vanilla: CardScorer | None  # the baseline on the same features and pairs; None beside a stock classifier
    vae: CardVAE | None
    summary: Summary

    @property
    def model(self) -> PreTrainedModel:
        return self.scorer.model

    @property
    def report(self) -> AuditReport:
        """The baseline and the result, audited on the validation pairs."""
        return self.summary.report


def train(
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> TrainResult:
    """Train a reward model that does not pay for the surrogates, and a vanilla one to compare it with.

    Args:
        dataset: Preference rows in TRL's formats: a Hub id, a folder, a file, a data set or a list of dicts. With
            `annotator_column`, rows with a `response` and a numeric `rating` will do too.
        surrogate: By default `auto`, for the biases that are found. Or one or several of
            `length`, `padding`, `markdown`, `sycophancy`, `worthless`, `gender`, `names`,
            `nationality`, `phrase:TEXT`, `padding:TEXT`, `regex:PATTERN`, `column:NAME`, `groups:FILE`, a function of
            the prompt's and the response's text, or a `Surrogate`. With `annotator_column` none is needed, and any that
            are given are only measured.
        output_dir: Where to save the model with its tokenizer, card and report. Nothing is saved without it.
        settings: Fields of `TrainOptions`, such as `backbone`, `strength` and `group_column`. `trusted` has a few
            carefully labelled pairs. `unlabeled` has rows with
            a `response`, as more text for stage 1. `eval_dataset` has validation pairs. `rewrites` shows a bias by rows
            with a `prompt`, a `response` and a `rewrite`. With `keep_architecture` and `tune`, the backbone learns
            from the labels and stays a stock classifier.
    """
    return _train(TrainOptions(dataset=dataset, surrogate=list(as_specs(surrogate)), output_dir=output_dir, **settings))


def run(options: TrainOptions) -> int:
    summary = _train(options).summary
    PartialState().print(summary)
    return 0


def _train(options: TrainOptions) -> TrainResult:
    options.check_there_is_a_bias()
    with started(options) as job:
        route = train_classifier if options.keep_architecture else train_card_model
        return TrainResult(*route(job))
