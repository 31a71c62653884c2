"""The README.md of every model that we save."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from card_hf.evaluation.intervals import Estimate
from card_hf.model.configuration_card import CardConfig
from card_hf.reporting.published import PLAIN_NAME, hub_id_of, public_record
from card_hf.reporting.summary import Summary
from card_hf.wording import counted

TEMPLATE = Path(__file__).with_name("model_card.md.jinja")
PAPER = "arxiv:2510.23751"
ARCHITECTURE_FIELDS = ("pooling", "feature_layers", "window_size", "encoder_type", "bias_free_size", "spurious_size")
SHOWN_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)


def write_model_card(
    folder: str | os.PathLike[str],
    model: Any,
    record: Mapping[str, Any] | None = None,
    *,
    repo_id: str | None = None,
    metrics: Mapping[str, float] | None = None,
    reads: str | None = None,
    changed: Sequence[str] | None = None,
    family: object = None,
) -> None:
    """For a CARD model, a VAE or a stock classifier.

    Args:
        record: Its "settings" and "results". Default: those in a CARD model's config.
        metrics: A trainer's last evaluation, which is shown where there are no results.
        reads: How a stock classifier is to be given its texts.
        changed, family: If it was debiased in place, the names of its new tensors and its family of checkpoints.
    """
    config, is_ours = model.config, isinstance(model.config, CardConfig)
    record = public_record(record or getattr(config, "training_summary", None))
    kind, base = "classifier" if changed is None else "in place", hub_id_of(model.name_or_path)
    if is_ours:
        kind, base = (
            "card" if config.model_type == CardConfig.model_type else "vae",
            hub_id_of(config.backbone_name or ""),
        )
        record["settings"] |= {name: getattr(config, name) for name in ARCHITECTURE_FIELDS}
    # A metric may be named after a surrogate's file.
    rows = [[name, f"{value:.4g}"] for name, value in (metrics or {}).items() if PLAIN_NAME.fullmatch(name)]
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag=None if kind == "vae" else "text-classification",
        base_model=base,
        tags=["card" if is_ours else "card-hf", "vae" if kind == "vae" else "reward-model", PAPER],
    )
    record |= {"kind": kind, "base": base or "a local model", "reads": reads, "changed": changed, "family": family}
    record |= {"model_id": json.dumps(repo_id or "path/to/this/folder"), "metrics": rows, "text": _as_markdown_text}
    card = ModelCard.from_template(data, template_str=TEMPLATE.read_text(encoding="utf-8"), **record)
    card.save(Path(folder, "README.md"))


def results_of(summary: Summary) -> dict[str, Any]:
    """What a model stores for its card: the first screen, and further figures. `summary` is the published one."""
    tables = [summary.table(), list(_figures(summary)), list(_strengths(summary))]
    words = {"headline": summary.headline, "sentences": summary.sentences()}
    return {**words, "counts": summary.counts, "tables": [table for table in tables if len(table) > 1]}


def _figures(summary: Summary) -> Iterator[list[str]]:
    models = summary.report.models.values()
    measure = "accuracy" if summary.report.provenance.has_labels else "agreement"
    yield ["held-out pairs", *summary.report.models]
    yield _row(measure, (own.accuracy for own in models))
    yield _row(f"worst-group {measure}", (own.worst_group_accuracy for own in models))
    for name, bias in summary.after.biases.items():
        for group, found in bias.accuracy_by_group.items():
            label = f"{name}: {measure}, {group} ({counted(found.count, 'pair')})"
            yield _row(label, (own.biases[name].accuracy_by_group.get(group) for own in models))
        if bias.dependence:
            yield _row(f"{name}: reward's correlation", (own.biases[name].dependence for own in models))
    for name, value in summary.dependence.items():
        yield _row(f"{name}: z_c's dependence (HSIC)", [*[None] * (len(models) - 1), value])


def _strengths(summary: Summary) -> Iterator[list[str]]:
    """What each strength did to the texts that chose it."""
    if (choice := summary.choice) is None:
        return
    first, measure = choice.tradeoffs[0.0], "accuracy" if summary.report.provenance.has_labels else "agreement"
    names = [f"shift by {name}" for name in first.shifts] + [f"correlation with {name}" for name in first.correlations]
    yield ["strength", measure, "with the biases held equal", *names]
    for strength, found in choice.tradeoffs.items():
        if strength in (*SHOWN_STRENGTHS, choice.strength):
            figures = (found.accuracy, found.controlled_accuracy, *found.shifts.values(), *found.correlations.values())
            yield _row(f"{strength:g}{' (chosen)' * (strength == choice.strength)}", figures)


def _row(label: str, figures: Iterable[Estimate | float | None]) -> list[str]:
    values = (each.value if isinstance(each, Estimate) else each for each in figures)
    return [label, *("n/a" if value is None else f"{value:.3f}" for value in values)]


def _as_markdown_text(value: Any) -> str:
    """Spell every character that Markdown or HTML could act on as a character reference."""
    plain = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    special = r"[\\`*\[\]<>&|#!~$@\r\n]|(?<![^\W_])_|_(?![^\W_])|:(?=//)"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", plain.strip())
