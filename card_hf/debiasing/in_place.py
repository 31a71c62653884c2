"""A debiased model that kept its source's architecture, with its model card."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from card_hf.checkpoints.model_files import write_record
from card_hf.debiasing.checkpoint import SourceFiles
from card_hf.model.modeling_card import follow_umask
from card_hf.reporting.model_card import write_in_place_card
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.model_scorer import SaveableScorer


class InPlaceScorer(ClassifierScorer, SaveableScorer):
    """Reads texts as `source` does, whose model it takes over."""

    def __init__(self, source: ClassifierScorer, files: SourceFiles | None, changed: Iterable[Tensor]) -> None:
        vars(self).update(vars(source), cut_text_count=0)
        self.files, weights = files, set(changed)
        self.changed = {name: weight for name, weight in self.model.named_parameters() if weight in weights}
        if files is not None:
            files.round(self.changed)
        self.training_summary: dict[str, Any] = {}

    def record(self, summary: dict[str, Any]) -> None:
        self.training_summary = summary

    def save_pretrained(self, directory: str | os.PathLike[str], *, repo_id: str | None = None) -> None:
        """Write the source's own files with the new weights, how they read a text, and a model card."""
        folder = Path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        if self.files is None:
            self.model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
        else:
            self.files.save(self.model, self.tokenizer, self.changed, folder)
        self.format.save(folder)
        write_record(folder, self.training_summary.get("settings", {}))
        follow_umask(folder)
        self.write_card(folder, repo_id)

    def write_card(self, folder: Path, repo_id: str | None) -> None:
        write_in_place_card(
            self.model, self.family, self.describe(), list(self.changed), self.training_summary, folder, repo_id
        )
