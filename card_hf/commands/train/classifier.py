"""`train` with `keep_architecture`: from preference rows to a saved stock classifier."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.surrogate import Surrogate
from card_hf.commands.conclusion import conclude, verdict_audit
from card_hf.commands.job import Job
from card_hf.debiasing.in_place import InPlaceScorer
from card_hf.errors import InputError
from card_hf.features.shared_work import shared_scoring
from card_hf.reporting.model_card import write_model_card
from card_hf.reporting.preview import preview_swaps
from card_hf.reporting.report import AuditReport
from card_hf.reporting.summary import Summary
from card_hf.training.texts import DataWarning, TrainingTexts
from card_hf.training.whole_model import load_classifier, train_classifier


class TrainedClassifier(InPlaceScorer):
    def write_card(self, folder: Path, repo_id: str | None) -> None:
        write_model_card(folder, self.model, self.training_summary, repo_id=repo_id, reads=self.describe())


def train_stock_model(job: Job, named: Sequence[Surrogate]) -> tuple[TrainedClassifier, Summary, AuditReport]:
    """No baseline is trained, as that would double the cost."""
    if job.sources["unlabeled"] is not None:
        raise InputError("keep_architecture has no stage 1, so it takes no unlabeled text.")
    options, data = job.options, job.read(named, needs_labels=True)
    texts = TrainingTexts(data, with_rewrites(named, data.rewrites), options)
    examination = verdict_audit(job, data, texts.corpus, named)
    model, lora = load_classifier(job.run, job.device)
    job.destination.create_repository()
    notes = preview_swaps(texts.corpus)

    # The summary has them.
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        rows = train_classifier(model, lora, texts, job.run, job.device)
    scorer = TrainedClassifier(rows.scorer, None, ())
    examination.add("debiased", examination.rewards(shared_scoring(scorer.score), scorer), scorer.describe())

    settings = {"surrogates": [each.name for each in texts.surrogates], "strength": rows.strength}
    settings |= job.recorded(scorer.model.dtype) | {"keep_architecture": True, "tune_layers": options.tune_layers}
    notes += [*rows.notes, f"It reads {scorer.describe()}."]
    summary = conclude(job, scorer, data, texts.corpus, examination, settings=settings, notes=notes)
    return scorer, summary, summary.report
