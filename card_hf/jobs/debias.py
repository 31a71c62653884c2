"""From an existing reward model to a debiased one on the same backbone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from card_hf.auditing.report import AuditReport
from card_hf.data.files import DataSource
from card_hf.data.spool import chunks
from card_hf.data.surrogates import SurrogateSpec, as_specs
from card_hf.errors import InputError, blaming
from card_hf.evaluation.metrics import measure
from card_hf.evaluation.summary import TrainingSummary
from card_hf.jobs.destination import Destination
from card_hf.jobs.finishing import Baseline, finish
from card_hf.jobs.fitting import fit_by_distilling, fit_from_surrogates
from card_hf.jobs.reading import read_corpus
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.classifier import load_scorer
from card_hf.scoring.scorer import CardScorer
from card_hf.training.options import NOT_FOR_DEBIAS, TrainOptions
from card_hf.training.pretrained import Pretrained, join_processes
from card_hf.training.source_model import reader_of
from card_hf.training.whitening import whiten
from card_hf.training.workspace import Workspace


@dataclass(frozen=True)
class DebiasResult:
    scorer: CardScorer
    summary: TrainingSummary
    report: AuditReport | None  # made when the model is saved or pushed

    @property
    def model(self) -> CardRewardModel:
        return self.scorer.model


def debias(
    model: str | os.PathLike[str],
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec],
    *,
    output_dir: str | os.PathLike[str] | None = None,
    unlabeled: DataSource | None = None,
    eval_dataset: DataSource | None = None,
    **settings: Any,
) -> DebiasResult:
    """Keep a reward model's backbone and the features that its head reads, and replace the head with CARD's.

    Args:
        model: The id or folder of a sequence classifier with one label.
        dataset: Preference rows to learn from, or rows with a `response`, to distil the model's own scores on.
        surrogate, output_dir, unlabeled, eval_dataset, settings: As for `train`, less those about the backbone.
    """
    if refused := [name for name in NOT_FOR_DEBIAS if name in settings]:
        raise InputError(f"debias keeps the model's own backbone and features, so it takes no {refused[0]}.")
    if not as_specs(surrogate):
        raise InputError("debias needs a surrogate, such as length.")
    options = TrainOptions(**settings)
    device = join_processes(options)
    destination = Destination(None if output_dir is None else Path(output_dir), options)
    with PartialState().main_process_first():
        reading = read_corpus(dataset, eval_dataset, unlabeled, as_specs(surrogate), options, needs_labels=False)
        source = load_scorer(model, dtype=options.dtype, device=device)
    examples = reading.corpus.examples
    with blaming(f"Cannot debias {model}"):
        reader = reader_of(source, examples)
    destination.prepare()
    work = Workspace(reading.corpus, Pretrained(reader, source.tokenizer), options, destination.directory)
    sides = (
        ([example.prompt for example in part], [example.response for example in part]) for part in chunks(examples)
    )
    scores = torch.tensor([reward for prompts, responses in sides for reward in source.score(prompts, responses)])

    if not reading.has_labels:
        reading = reading.ranked_by(scores)
        work.corpus = reading.corpus
    whitened, whitening = whiten(work)
    if reading.has_labels:
        outcome = fit_from_surrogates(whitened, has_own_validation=eval_dataset is not None)
    else:
        outcome = fit_by_distilling(whitened, scores)
    whitening.fold_into(outcome.fit.model.latent_encoder)
    before = measure(scores, work.features, work.corpus.surrogates, work.corpus.validation)
    return DebiasResult(*finish(work, reading, outcome, destination, Baseline("source", before, source.score)))
