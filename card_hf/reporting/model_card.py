"""The README.md that goes to the Hub with a model."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedModel

from card_hf.checkpoints.families import Family
from card_hf.model.configuration_card import CardConfig

TEMPLATE = Path(__file__).with_name("model_card.md.jinja")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
PAPER = "arxiv:2510.23751"
TABLES = ("biases", "figures", "trade", "metrics")
ARCHITECTURE_FIELDS = ("pooling", "feature_layers", "window_size", "encoder_type", "bias_free_size", "spurious_size")


def write_model_card(
    config: CardConfig,
    directory: str | os.PathLike[str],
    repo_id: str | None = None,
    trainer_metrics: Mapping[str, float] | None = None,
) -> None:
    """For a CARD model, or for a VAE."""
    summary = dict(config.training_summary or {})
    summary["settings"] = summary.get("settings", {}) | {name: getattr(config, name) for name in ARCHITECTURE_FIELDS}
    if not summary.get("figures"):
        # Another trainer has changed the model since.
        summary = {name: summary[name] for name in ("settings", "counts") if name in summary}
    kind = "reward model" if config.model_type == CardConfig.model_type else "vae"
    summary = _with_metrics(summary, trainer_metrics)
    _write(kind, config.backbone_name or "", summary, directory, repo_id, is_plain=config.encoder_type == "identity")


def write_in_place_card(
    model: PreTrainedModel,
    family: Family,
    how: str,
    changed: list[str],
    summary: Mapping[str, Any],
    folder: Path,
    repo_id: str | None,
) -> None:
    """For a model that kept its source's class. It reads texts `how`, and `changed` names its new tensors."""
    details = {"family": family, "how": how, "changed": changed}
    _write("in place", model.name_or_path, summary, folder, repo_id, **details)


def write_classifier_card(
    model: PreTrainedModel,
    how: str,
    summary: Mapping[str, Any],
    folder: Path,
    repo_id: str | None,
    trainer_metrics: Mapping[str, float] | None = None,
) -> None:
    """For a stock classifier that `CardRewardTrainer` trained."""
    _write("classifier", model.name_or_path, _with_metrics(summary, trainer_metrics), folder, repo_id, how=how)


def _with_metrics(summary: Mapping[str, Any], metrics: Mapping[str, float] | None) -> dict[str, Any]:
    rows = [[name, f"{value:.4g}"] for name, value in (metrics or {}).items() if "figures" not in summary]
    return {**summary, "metrics": [["evaluation", "value"], *rows]}


def _write(
    kind: str,
    base: str,
    summary: Mapping[str, Any],
    directory: str | os.PathLike[str],
    repo_id: str | None,
    **more: Any,
) -> None:
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag=None if kind == "vae" else "text-classification",
        base_model=hub_id_of(base),
        tags=[
            "card-hf" if kind in ("in place", "classifier") else "card",
            "vae" if kind == "vae" else "reward-model",
            PAPER,
        ],
    )
    ModelCard.from_template(
        data,
        template_str=TEMPLATE.read_text(encoding="utf-8"),
        kind=kind,
        model_id=json.dumps(repo_id or "path/to/this/folder"),
        base=public_name(base) or "none",
        tables=[summary[name] for name in TABLES if len(summary.get(name, ())) > 1],
        text=as_markdown_text,
        **dict[str, Any](settings={}, counts={}) | dict(summary) | more,
    ).save(Path(directory) / "README.md")


def hub_id_of(name: str) -> str | None:
    return name if HUB_ID.fullmatch(name) and not os.path.exists(name) else None


def public_name(name: str) -> str:
    """A folder's path must not be published."""
    return hub_id_of(name) or Path(name).name


def as_markdown_text(value: Any) -> str:
    """Spell every character that Markdown or HTML could act on as a character reference."""
    plain = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return re.sub(
        r"[\\`*\[\]<>&|#!~$@\r\n]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", lambda m: f"&#{ord(m[0])};", plain.strip()
    )
