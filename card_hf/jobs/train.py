"""From preference rows to a saved, debiased reward model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import PartialState

from card_hf.auditing.report import AuditReport
from card_hf.data.files import DataSource
from card_hf.data.surrogates import SurrogateSpec, as_specs
from card_hf.evaluation.summary import TrainingSummary
from card_hf.jobs.destination import Destination
from card_hf.jobs.finishing import Baseline, cached_scoring, finish
from card_hf.jobs.fitting import Outcome, fit_from_annotators, fit_from_surrogates
from card_hf.jobs.reading import read_corpus
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.scorer import CardScorer
from card_hf.training.options import TrainOptions
from card_hf.training.pretrained import join_processes, load_pretrained
from card_hf.training.stage_two import fit_vanilla
from card_hf.training.workspace import Workspace
from card_hf.vae.modeling import CardVAE


@dataclass(frozen=True)
class TrainResult:
    scorer: CardScorer
    vanilla: CardScorer  # the baseline, trained on the same features and pairs
    vae: CardVAE | None  # as stage 1 left it, before a lower strength weakened the encoder
    summary: TrainingSummary
    report: AuditReport | None  # both models audited on the validation pairs; made when the model is saved or pushed

    @property
    def model(self) -> CardRewardModel:
        return self.scorer.model


def train(
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    unlabeled: DataSource | None = None,
    eval_dataset: DataSource | None = None,
    **settings: Any,
) -> TrainResult:
    """Train a reward model that does not pay for the surrogates, and a vanilla one to compare it with.

    Args:
        dataset: Preference rows in TRL's formats: a Hub id, a folder, a file, a data set or a list of dicts. With
            `annotator_column`, rows with a `response` and a numeric `rating` will do too.
        surrogate: One or several of `length`, `markdown`, `sycophancy`, `phrase:TEXT`, `regex:PATTERN`, `column:NAME`,
            a function of the prompt's and the response's text, or a `Surrogate`. With `annotator_column` none is
            needed, and any that are given are only measured.
        output_dir: Where to save the model with its tokenizer, card and report. Nothing is saved without it.
        unlabeled: Rows with a `response` and an optional `prompt`, as more text for stage 1.
        eval_dataset: Validation pairs. By default whole groups are held out of `dataset`.
        settings: Fields of `TrainOptions`, such as `backbone`, `method`, `strength`, `group_column` and `seed`.
    """
    options = TrainOptions(**settings)
    device = join_processes(options)
    destination = Destination(None if output_dir is None else Path(output_dir), options)
    with PartialState().main_process_first():
        reading = read_corpus(dataset, eval_dataset, unlabeled, as_specs(surrogate), options)
        pretrained = load_pretrained(options, device)
    destination.prepare()
    corpus = reading.corpus
    work = Workspace(corpus, pretrained, options, destination.directory)

    vanilla = fit_vanilla(work)
    if reading.panel is not None:
        outcome = fit_from_annotators(work, reading.panel)
    elif options.method == "vanilla":
        outcome = Outcome(vanilla, {"surrogates": [surrogate.name for surrogate in corpus.surrogates], "strength": 0.0})
    else:
        outcome = fit_from_surrogates(work, has_own_validation=eval_dataset is not None)

    vanilla_scorer = CardScorer(vanilla.model, pretrained.tokenizer)
    baseline = Baseline("vanilla", vanilla.validation, cached_scoring(vanilla_scorer, options.cache_dir))
    scorer, summary, report = finish(work, reading, outcome, destination, baseline)
    return TrainResult(scorer, vanilla_scorer, outcome.vae, summary, report)
