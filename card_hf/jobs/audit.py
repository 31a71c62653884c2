"""Find out what reward models pay for."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from card_hf.auditing.examination import Examination
from card_hf.auditing.report import AuditReport
from card_hf.biases.specs import BUILT_IN, SurrogateSpec, as_specs, parse_surrogates
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS, DataSource, load_rows
from card_hf.data.formats import read_pairs
from card_hf.data.rm_bench import is_rm_bench, style_pairs
from card_hf.data.splits import sample_pairs
from card_hf.errors import InputError, error_context
from card_hf.options.audit import AuditOptions
from card_hf.scoring.loading import ModelSource, load_scorer


def audit(
    model: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource],
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> AuditReport:
    """Test reward models with edits that should change nothing, and measure their correlations with each surrogate.

    Args:
        model: Whatever `load_scorer` takes. Several, as a list or by name, are compared.
        dataset: Preference rows, or an RM-Bench file. Of several splits, a validation or test split is read.
        surrogate: As for `train`. Default: `length`, `markdown` and `sycophancy`.
        output_dir: Where to write report.json and report.html.
        settings: Fields of `AuditOptions`.
    """
    options = AuditOptions(**settings)
    surrogates = parse_surrogates(as_specs(surrogate) or BUILT_IN)
    models = _by_name(model)
    with error_context("dataset"):
        rows = load_rows(dataset, EVALUATION_SPLITS + TRAINING_SPLITS, options.columns)
        styled = is_rm_bench(rows)
        # RM-Bench counts a tie as wrong, so its few identical responses stay in.
        pairs = read_pairs(style_pairs(rows) if styled else rows, options.group_column, keep_all=styled)
        pairs = sample_pairs(pairs, options.max_pairs, options.seed)
        examination = Examination(pairs, surrogates, options.seed, is_rm_bench=styled)
    if output_dir is not None:
        Path(output_dir).mkdir(parents=True, exist_ok=True)

    findings, formats, notes = {}, {}, rows.notes()
    for name, source in models.items():
        device = "cpu" if options.use_cpu else None
        scorer = load_scorer(source, dtype=options.dtype, device=device, **options.source_arguments)
        formats[name] = scorer.describe()
        with error_context(name):
            findings[name] = examination.examine(scorer.score)
        notes += [f"Texts that {name} scored: {note}." for note in scorer.notes()]
        # Or it would still be in memory while the next one loads.
        del scorer
    report = AuditReport(len(pairs), examination.skew(), findings, notes, formats)
    if output_dir is not None:
        report.save(output_dir)
    return report


def _by_name(model: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource]) -> dict[str, ModelSource]:
    if isinstance(model, Mapping):
        named = dict(model)
    else:
        named = {}
        for source in model if isinstance(model, Sequence) and not isinstance(model, str) else [model]:
            name = _name_of(source)
            named[f"{name} ({len(named) + 1})" if name in named else name] = source
    if not named:
        raise InputError("There is no model to audit.")
    return named


def _name_of(source: ModelSource) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return getattr(source, "__name__", type(source).__name__)
