"""A debiased model that kept its source's architecture, with its model card."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from torch import Tensor

from card_hf.debiasing.checkpoint import SourceFiles
from card_hf.model.modeling_card import follow_umask
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.model_card import as_markdown_text, hub_id_of
from card_hf.scoring.model_scorer import SaveableScorer

TEMPLATE = Path(__file__).with_name("model_card.md.jinja")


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
        follow_umask(folder)

        source = hub_id_of(self.model.name_or_path)
        tags = ["card", "reward-model", "arxiv:2510.23751"]
        ModelCard.from_template(
            ModelCardData(
                library_name="transformers", pipeline_tag="text-classification", base_model=source, tags=tags
            ),
            template_str=TEMPLATE.read_text(encoding="utf-8"),
            source=source or Path(self.model.name_or_path).name,
            architecture=type(self.model).__name__,
            model_id=json.dumps(repo_id or "path/to/this/folder"),
            how=self.describe(),
            changed=list(self.changed),
            text=as_markdown_text,
            **self.training_summary,
        ).save(folder / "README.md")
