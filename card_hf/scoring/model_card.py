"""The README.md that goes to the Hub with a model."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from card_hf.model.configuration_card import CardConfig

TEMPLATE = Path(__file__).with_name("model_card.md.jinja")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
ARCHITECTURE_FIELDS = ("pooling", "feature_layers", "window_size", "encoder_type", "bias_free_size", "spurious_size")


def write_model_card(
    config: CardConfig,
    directory: str | os.PathLike[str],
    repo_id: str | None = None,
    trainer_metrics: Mapping[str, float] | None = None,
) -> None:
    summary = config.training_summary or {}
    backbone = config.backbone_name or ""
    is_reward_model = config.model_type == CardConfig.model_type
    tables = [summary["figures"], summary.get("trade")] if summary.get("figures") else []
    if not tables and trainer_metrics:
        tables = [[["evaluation", "value"], *([name, f"{value:.4g}"] for name, value in trainer_metrics.items())]]
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-classification" if is_reward_model else None,
        base_model=hub_id_of(backbone),
        tags=["card", "reward-model" if is_reward_model else "vae", "arxiv:2510.23751"],
    )
    card = ModelCard.from_template(
        data,
        template_str=TEMPLATE.read_text(encoding="utf-8"),
        is_reward_model=is_reward_model,
        is_vanilla=config.encoder_type == "identity",
        model_id=json.dumps(repo_id or "path/to/this/folder"),
        backbone=hub_id_of(backbone) or Path(backbone).name or "none",
        settings=summary.get("settings", {}) | {name: getattr(config, name) for name in ARCHITECTURE_FIELDS},
        counts=summary.get("counts", {}),
        tables=[rows for rows in tables if rows],
        headline=summary.get("headline") if summary.get("figures") else None,
        from_train=bool(summary.get("figures")),
        verdicts=summary.get("verdicts", []),
        notes=summary.get("notes", []),
        text=as_markdown_text,
    )
    card.save(Path(directory) / "README.md")


def hub_id_of(name: str) -> str | None:
    """None for a folder, whose path must not be published."""
    return name if HUB_ID.fullmatch(name) and not os.path.exists(name) else None


def as_markdown_text(value: Any) -> str:
    """Spell every character that Markdown or HTML could act on as a character reference."""
    plain = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return re.sub(
        r"[\\`*\[\]<>&|#!~$@\r\n]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", lambda m: f"&#{ord(m[0])};", plain.strip()
    )
