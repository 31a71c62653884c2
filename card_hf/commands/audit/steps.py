"""Find out what reward models and reward functions pay for, and what a run's log shows."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from card_hf.auditing import ledger
from card_hf.auditing.budget import indispensable, needed, within_budget
from card_hf.auditing.drift import examine_log
from card_hf.auditing.examination import Examination
from card_hf.auditing.rewards import TEXTS_FOR_NOISE, AuditedReward, Part
from card_hf.auditing.search import search
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import AUDITED, SurrogateSpec, as_specs, columns_of, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.commands.audit.settings import AuditOptions
from card_hf.commands.folders import claimed
from card_hf.data.files import DataSource
from card_hf.data.preferences import Preferences, read_data
from card_hf.data.spool import Selection
from card_hf.errors import BAD_INPUT, GATE_FAILED, InputError, error_context
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.evaluation.log_findings import LogFindings
from card_hf.flags import note
from card_hf.reporting.commands import FLAGS_FILE
from card_hf.reporting.provenance import SUM, Provenance, digest_of, reading_flags
from card_hf.reporting.report import AuditReport
from card_hf.scoring.function_files import names_function
from card_hf.scoring.function_scorer import FunctionScorer, function_name
from card_hf.scoring.loading import ModelSource, load_scorer, name_of
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.options import SourceOptions
from card_hf.scoring.scorer import BaseScorer
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.wording import counted, shortened

MOST_PAIRS_FROM_A_LOG = 500
# Of a budget, the most that goes to texts other than the edits.
UNEDITED_SHARE = 0.35
Models = Mapping[str, ModelSource]


def audit(
    model: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource] | None,
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> AuditReport:
    """Test rewards with edits that should earn nothing, and measure their correlations with each surrogate.

    Args:
        model: Whatever `load_scorer` takes. Several, as a list or by name, are compared with the first, or with
            `reward_weights` audited as their sum. With None, only the log's `reward_column` is read.
        dataset: Pairs, single responses, a run's log or an RM-Bench file. A validation or test split comes first.
        surrogate: As for `train`. Default: `length`, `markdown`, `sycophancy` and `worthless`.
        output_dir: Where to write report.json and report.html, and until then the rewards that functions have given.
        settings: Fields of `AuditOptions`, such as `search`, `budget` and `rewrites`. All rewrites are tried, so give
            others than a model was debiased with.
    """
    options = AuditOptions(dataset=dataset, output_dir=output_dir, **settings)
    if options.fail_above is not None:
        raise InputError("In Python, fail_above is the report's method: audit(...).gate(threshold).passed.")
    with _replacing_report(output_dir):
        sources, surrogates = _by_name(model, options), parse_surrogates(as_specs(surrogate) or AUDITED)
        # A function is loaded now, as it takes no memory and says which columns it needs.
        models = {n: _load(m, options) if names_function(m) or not name_of(m) else m for n, m in sources.items()}
        data, log = _read(options, surrogates)
        if models:
            phrases = [f"padding:{each.name}" for each in log.phrases] if log else []
            surrogates += parse_surrogates([spec for spec in phrases if spec not in as_specs(surrogate)])
            data, examination = _plan(data, surrogates, models, options)
        provenance, notes = _provenance(data, sources, models, options), list(data.notes)
        for name, parts in ({SUM: models} if provenance.weights else {n: {n: models[n]} for n in models}).items():
            notes += _examine(examination, name, parts, data, options, provenance)
        report = (examination.report if models else AuditReport)(notes=notes, provenance=provenance, log=log)
        if output_dir is not None:
            Path(output_dir, FLAGS_FILE).unlink(missing_ok=True)
            report.save(output_dir)
    return report


def run(options: AuditOptions) -> int:
    print(report := audit(**vars(replace(options, fail_above=None))))
    if options.fail_above is None:
        return 0
    note(f"card-hf: {(gate := report.gate(options.fail_above))}")
    return 0 if gate.passed else GATE_FAILED if gate.failures else BAD_INPUT


@contextmanager
def _replacing_report(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """An earlier report is set aside, so that it is neither lost nor taken for that of a run that fails."""
    with claimed(folder):
        for path in _files(folder, "report.json", "report.html"):
            path.replace(path.with_name(f"earlier-{path.name}"))
        yield
        for path in _files(folder, "earlier-report.json", "earlier-report.html", ledger.PATTERN):
            path.unlink()


def _files(folder: str | os.PathLike[str] | None, *patterns: str) -> list[Path]:
    return [] if folder is None else [path for each in patterns for path in Path(folder).glob(each)]


def _by_name(model: Any, options: AuditOptions) -> Models:
    named = dict(model) if isinstance(model, Mapping) else {}
    is_list = isinstance(model, Sequence) and not isinstance(model, str)
    for source in () if model is None or isinstance(model, Mapping) else model if is_list else [model]:
        name = name_of(source) or function_name(source)
        named[f"{name} ({len(named) + 1})" if name in named else name] = source
    if not named and (options.reward_column is None or options.search or options.rewrites is not None):
        raise InputError("There is no model to audit. A log's reward_column will do, but not for a search or rewrites.")
    if options.reward_weights and len(options.reward_weights) != len(named):
        raise InputError(f"Got {counted(len(options.reward_weights), 'weight')} for {counted(len(named), 'model')}.")
    return named


def _read(options: AuditOptions, surrogates: Sequence[Surrogate]) -> tuple[Preferences, LogFindings | None]:
    more: dict[str, Any] = {"rewrites": options.rewrites, "reserved": columns_of(surrogates), "needs_labels": False}
    data = read_data(options.dataset, options, seed=options.seed, validation_share=1, **more)
    with error_context("dataset"):
        log = examine_log(data.log, str(options.reward_column), surrogates) if data.log else None
    return data.with_at_most(options.max_pairs or (MOST_PAIRS_FROM_A_LOG if log else None), options.seed), log


@error_context("dataset")
def _plan(
    data: Preferences, surrogates: Sequence[Surrogate], models: Models, options: AuditOptions
) -> tuple[Preferences, Examination]:
    """The texts to score. Under a budget there are fewer pairs and fewer edits."""
    surrogates = with_rewrites(surrogates, data.rewrites)
    columns = [name for each in models.values() for name in getattr(each, "required_columns", None) or ()]
    if options.budget is None:
        return data, Examination(data, surrogates, options.seed, read_columns=columns)
    texts = options.budget - options.search * options.search_budget - TEXTS_FOR_NOISE
    count = min(len(data.validation), int(UNEDITED_SHARE * texts / 2))
    while count >= min(FEWEST_GROUPS, len(data.validation)):
        sample = data.with_at_most(count, options.seed)
        examination = Examination(sample, surrogates, options.seed, read_columns=columns)
        if (excess := len(indispensable(examination.corpus)) / (UNEDITED_SHARE * texts)) <= 1.2:
            examination.corpus = within_budget(examination.corpus, texts, options.seed)
            return sample, examination
        count = int(count / excess)
    raise InputError(f"a budget of {options.budget} texts does not cover {FEWEST_GROUPS} pairs with their edits.")


def _provenance(data: Preferences, sources: Models, models: Models, options: AuditOptions) -> Provenance:
    rewrites = {} if options.rewrites is None else {"rewrites": name_of(options.rewrites) or "REWRITES"}
    return Provenance(
        options.seed,
        data.name,
        digest_of(data.validation),
        data.layout,
        reading_flags(options, SourceOptions) | rewrites,
        sources={name: path for name, source in sources.items() if (path := name_of(source))},
        output_dir=name_of(options.output_dir),
        has_labels=data.has_labels,
        can_train=not data.is_rm_bench,
        reward_column=options.reward_column,
        weights=dict(zip(models, options.reward_weights, strict=False)),
        functions=[name for name, scorer in models.items() if isinstance(scorer, FunctionScorer)],
    )


def _examine(
    examination: Examination, name: str, models: Models, data: Preferences, options: AuditOptions, run: Provenance
) -> list[str]:
    """Add one model or one sum, and return the notes on it. It leaves memory before the next one loads."""
    corpus, notes, parts = examination.corpus, list[str](), list[Part]()
    own = Selection(corpus.examples, range(corpus.own_texts))
    total = len(needed(corpus)) + options.search * options.search_budget
    spare = (options.budget or math.inf) - total - TEXTS_FOR_NOISE
    for part, source in models.items():
        scorer = _load(source, options)
        examination.input_formats[part], run.revisions[part] = scorer.describe(), scorer.revision
        scorer.check_columns(dict.fromkeys(column for example in own for column in example.columns))
        if isinstance(scorer, ModelScorer):
            with error_context(part):
                notes += check_vocabulary(scorer.tokenizer, own)
        is_paid = not isinstance(scorer, ModelScorer)
        if not options.disable_tqdm:
            note(f"Scoring up to {total + TEXTS_FOR_NOISE * is_paid} texts with {part} (--budget sets a limit).")
        paid = ledger.Ledger(part, scorer, Path(run.output_dir) if run.output_dir and is_paid else None)
        parts.append(Part(part, scorer, run.weights.get(part, 1.0), paid, options.batch_size, spare))
    label = f"Auditing {shortened(name, 40)}"
    with tqdm(desc=label, total=total * len(parts), unit="text", delay=2, disable=options.disable_tqdm) as bar:
        measurement, own_notes = examination.measure(name, reward := AuditedReward(parts, bar.update))
        if options.search:
            examination.amend(name, search=search(measurement, reward, options.search_budget, options.seed))
        # Stored rewards are not scored, and a search need not spend its whole budget.
        bar.total = bar.n
    if data.is_rm_bench:
        levels = np.array([pair.chosen.columns["difficulty"] for pair in data.validation])[measurement.is_scored]
        examination.amend(name, rm_bench=measurement.accuracies({n: levels == n for n in ("easy", "normal", "hard")}))
    run.texts_scored.update({part.name: part.scored for part in parts})
    return [*own_notes, *notes, *(each for part in parts for each in part.notes())]


def _load(source: ModelSource, options: AuditOptions) -> BaseScorer:
    device = "cpu" if options.use_cpu else None
    return load_scorer(source, dtype=options.dtype, device=device, **options.source_arguments)
