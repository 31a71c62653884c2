"""Find out what reward models and reward functions pay for, and what labels or a run's log favour."""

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
from card_hf.auditing.budget import indispensable, needed, with_fewer_edits, within_budget
from card_hf.auditing.drift import examine_log
from card_hf.auditing.examination import Examination
from card_hf.auditing.labels import MOST_PAIRS, examine_labels, trusted_accuracies
from card_hf.auditing.rewards import AuditedReward, Part
from card_hf.auditing.search import search
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import (
    AUDITED,
    AUTO,
    SurrogateSpec,
    as_specs,
    columns_of,
    parse_request,
    parse_surrogates,
    text_of,
)
from card_hf.biases.surrogate import Surrogate
from card_hf.commands.audit.settings import AuditOptions
from card_hf.commands.folders import claimed
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS, DataSource
from card_hf.data.preferences import Preferences, read_data
from card_hf.data.spool import Selection
from card_hf.errors import BAD_INPUT, GATE_FAILED, InputError, error_context
from card_hf.evaluation.intervals import FEWEST_GROUPS, Array
from card_hf.evaluation.label_findings import LabelFindings
from card_hf.evaluation.log_findings import LogFindings
from card_hf.flags import note
from card_hf.reporting.commands import FLAGS_FILE
from card_hf.reporting.provenance import SUM, Provenance, digest_of, reading_flags
from card_hf.reporting.report import AuditReport
from card_hf.scoring.function_scorer import FunctionScorer, function_name, names_function
from card_hf.scoring.loading import ModelSource, load_scorer, name_of
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.options import SourceOptions
from card_hf.scoring.scorer import BaseScorer
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.wording import counted, shortened

MOST_PAIRS_FROM_A_LOG = 500
# Of a budget, the most that goes to texts other than the edits.
UNEDITED_SHARE = 0.35
# Beyond those that strip it. A phrase that matters shows on far fewer.
TEXTS_FOR_A_PHRASE = 200
FOR_MODELS = ("baseline", "search", "rewrites", "correction")
Models = Mapping[str, ModelSource]


def audit(
    model: Any = None,
    dataset: DataSource | None = None,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> AuditReport:
    """Test rewards with edits that should earn nothing. Without a model, say what the labels or a log favour.

    Args:
        model: Whatever `load_scorer` takes. Several, as a list or by name, are compared with the first, or with
            `reward_weights` audited as their sum. It may be left out, as in `audit(pairs)`.
        dataset: Pairs, single responses, a run's log or an RM-Bench file. Of several splits, a model is audited on
            the validation or test split, and the labels on the training split.
        surrogate: As for `train`. The default is `auto`: `length`, `markdown`, `sycophancy`, `worthless` and the
            phrases that the labels favour.
        output_dir: Where to write report.json and report.html, and until then the rewards that functions have given.
        settings: Fields of `AuditOptions`, such as `baseline`, `trusted`, `search`, `budget` and `rewrites`. All
            rewrites are tried, so give others than a model was debiased with.
    """
    model, dataset = (None, model) if dataset is None else (model, dataset)
    options = AuditOptions(
        dataset=dataset, surrogate=[*as_specs(surrogate)] or [AUTO], output_dir=output_dir, **settings
    )
    if options.fail_above is not None:
        raise InputError("In Python, fail_above is the report's method: audit(...).gate(threshold).passed.")
    with _replacing_report(output_dir):
        sources, named = _by_name(model, options), parse_request(options.surrogate)[0]
        # A function is loaded now, as it takes no memory and says which columns it needs.
        models = {n: _load(m, options) if names_function(m) or not name_of(m) else m for n, m in sources.items()}
        data, log, labels = _read(options, named, has_models=bool(models))
        if models:
            report = _audit_models(data, log, labels, sources, models, options)
        else:
            report = AuditReport(notes=list(data.notes), provenance=_provenance(data, {}, {}, options), log=log)
        report = replace(report, labels=labels)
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
    """The baseline comes first."""
    named = dict(model) if isinstance(model, Mapping) else {}
    is_list = isinstance(model, Sequence) and not isinstance(model, str)
    for source in () if model is None or isinstance(model, Mapping) else model if is_list else [model]:
        name = name_of(source) or function_name(source)
        named[f"{name} ({len(named) + 1})" if name in named else name] = source
    if not named and (flags := [flag for flag in FOR_MODELS if getattr(options, flag)]):
        raise InputError(f"There is no model to audit, and {flags[0]} needs one.")
    if options.reward_weights and len(options.reward_weights) != len(named):
        raise InputError(f"Got {counted(len(options.reward_weights), 'weight')} for {counted(len(named), 'model')}.")
    if options.baseline is None:
        return named
    name = name_of(options.baseline) or function_name(options.baseline)
    return {f"{name} (baseline)" if name in (*named, SUM) else name: options.baseline, **named}


def _specs(options: AuditOptions) -> list[SurrogateSpec]:
    """The named ones, and for `auto` the built-in ones."""
    named = [spec for spec in options.surrogate if spec != AUTO]
    return [*named, *(spec for spec in AUDITED if AUTO in options.surrogate and spec not in named)]


def _read(
    options: AuditOptions, named: Sequence[Surrogate], *, has_models: bool
) -> tuple[Preferences, LogFindings | None, LabelFindings | None]:
    """The data, with what its logged rewards or its labels show by themselves."""
    more: dict[str, Any] = {"rewrites": options.rewrites, "trusted": options.trusted, "reserved": columns_of(named)}
    # The labels that matter are those that a model will learn from.
    more["splits"] = None if has_models else TRAINING_SPLITS + EVALUATION_SPLITS
    data = read_data(options.dataset, options, seed=options.seed, validation_share=1, needs_labels=False, **more)
    if not has_models and not (data.log or data.has_labels):
        raise InputError("There is no model to audit, and the rows have no labels. For a log, name its reward_column.")
    if not has_models and data.log and data.trusted:
        raise InputError("There is no model to audit, and trusted pairs cannot check a log.")
    with error_context("dataset"):
        if data.log:
            return data, examine_log(data.log, str(options.reward_column), parse_surrogates(_specs(options))), None
        if not data.has_labels:
            return data, None, None
        # With a model, max_pairs saves scoring, and reading more labels costs little.
        most = (not has_models and options.max_pairs) or MOST_PAIRS
        return data, None, examine_labels(data.validation, named, data.trusted, seed=options.seed, most_pairs=most)


def _audit_models(
    data: Preferences,
    log: LogFindings | None,
    labels: LabelFindings | None,
    sources: Models,
    models: Models,
    options: AuditOptions,
) -> AuditReport:
    specs = [f"padding:{each.name}" for each in log.phrases] if log else []
    # A budget covers one wording of each phrase.
    for taste in labels.tastes if labels and AUTO in options.surrogate else ():
        specs += taste.specs[: taste.is_phrase if options.budget else None] * taste.is_finding
    found = parse_surrogates([spec for spec in specs if text_of(spec) and spec not in options.surrogate])
    data, examination = _plan(data, parse_surrogates(_specs(options)), found, models, options)
    run = _provenance(data, sources, models, options)
    rewards = {name: {name: source} for name, source in models.items() if name not in run.weights}
    rewards |= {SUM: {name: models[name] for name in run.weights}} if run.weights else {}
    notes, trusted_rewards = list(data.notes), {}
    for name, parts in rewards.items():
        own_notes, trusted_rewards[name] = _examine(examination, name, parts, data, options, run)
        notes += own_notes
    return replace(examination.report(notes, run, log), trusted=trusted_accuracies(data.trusted, trusted_rewards))


@error_context("dataset")
def _plan(
    data: Preferences, named: Sequence[Surrogate], found: Sequence[Surrogate], models: Models, options: AuditOptions
) -> tuple[Preferences, Examination]:
    """The texts to score. Under a budget there are fewer pairs and fewer edits."""
    # The phrases come first, as `sycophancy` would strip only a part of some.
    surrogates = with_rewrites([*found, *named], data.rewrites)
    columns = [name for each in models.values() for name in getattr(each, "required_columns", None) or ()]
    compares = len(models) - max(len(options.reward_weights) - 1, 0) > 1

    def planned(pairs: int | None) -> tuple[Preferences, Examination]:
        sample = (data.with_whole_prompts if compares else data.with_at_most)(pairs, options.seed)
        examination = Examination(sample, surrogates, options.seed, read_columns=columns)
        for each in found:
            examination.corpus = with_fewer_edits(examination.corpus, [each.name], TEXTS_FOR_A_PHRASE, options.seed)
        return sample, examination

    most = options.max_pairs or (MOST_PAIRS_FROM_A_LOG if data.log else None)
    if options.budget is None:
        return planned(most)
    texts = options.budget - options.search * options.search_budget - 2 * len(data.trusted)
    count = min(most or len(data.validation), len(data.validation), int(UNEDITED_SHARE * texts / 2))
    while count >= min(FEWEST_GROUPS, most or FEWEST_GROUPS, len(data.validation)):
        sample, examination = planned(count)
        if (excess := len(indispensable(examination.corpus)) / (UNEDITED_SHARE * texts)) <= 1.2:
            examination.corpus = within_budget(examination.corpus, texts, options.seed)
            return sample, examination
        count = int(count / excess)
    besides = f", besides the {len(data.trusted)} trusted pairs" * bool(data.trusted)
    raise InputError(
        f"a budget of {options.budget} texts does not cover {FEWEST_GROUPS} pairs with their edits{besides}."
    )


def _provenance(data: Preferences, sources: Models, models: Models, options: AuditOptions) -> Provenance:
    rewrites = {} if options.rewrites is None else {"rewrites": name_of(options.rewrites) or "REWRITES"}
    baseline = None if options.baseline is None else next(iter(models))
    return Provenance(
        options.seed,
        data.name,
        digest_of(data.validation),
        data.layout,
        reading_flags(options, SourceOptions) | rewrites if models else reading_flags(options),
        sources={name: path for name, source in sources.items() if (path := name_of(source))},
        output_dir=name_of(options.output_dir),
        has_labels=data.has_labels,
        can_train=not data.is_rm_bench,
        reward_column=options.reward_column,
        weights=dict(zip((name for name in models if name != baseline), options.reward_weights, strict=False)),
        functions=[
            name for name, scorer in models.items() if isinstance(getattr(scorer, "bare", None), FunctionScorer)
        ],
        correction=name_of(options.correction),
        baseline=baseline,
        trusted=name_of(options.trusted),
    )


def _examine(
    examination: Examination, name: str, models: Models, data: Preferences, options: AuditOptions, run: Provenance
) -> tuple[list[str], Array]:
    """Add one model or one sum, and return the notes on it and its rewards for the sides of the trusted pairs.

    It leaves memory before the next one loads.
    """
    corpus, notes, parts = examination.corpus, list[str](), list[Part]()
    own = Selection(corpus.examples, range(corpus.own_texts))
    trusted, searches = (
        [side for pair in data.trusted for side in pair.examples],
        options.search and name != run.baseline,
    )
    total = len(needed(corpus)) + len(trusted) + searches * options.search_budget
    spare = (options.budget or math.inf) - total
    for part, source in models.items():
        scorer = _load(source, options, is_corrected=name != run.baseline)
        examination.input_formats[part], run.revisions[part] = scorer.describe(), scorer.revision
        scorer.check_columns(dict.fromkeys(column for example in own for column in example.columns))
        if trusted:
            with error_context("trusted"):
                scorer.check_columns(dict.fromkeys(column for example in trusted for column in example.columns))
        if isinstance(scorer, ModelScorer):
            with error_context(part):
                notes += check_vocabulary(scorer.tokenizer, own)
        is_paid = not isinstance(scorer, ModelScorer)
        if not options.disable_tqdm:
            note(f"Scoring up to {total} texts with {part} (--budget sets a limit).")
        paid = ledger.Ledger(part, scorer, Path(run.output_dir) if run.output_dir and is_paid else None)
        parts.append(Part(part, scorer, run.weights.get(part, 1.0), paid, options.batch_size, spare))
    label = f"Auditing {shortened(name, 40)}"
    with tqdm(desc=label, total=total * len(parts), unit="text", delay=2, disable=options.disable_tqdm) as bar:
        measurement = examination.measure(name, reward := AuditedReward(parts, bar.update))
        trusted_rewards = reward.by_part(trusted, np.zeros(len(trusted), int)).sum(0) if trusted else np.zeros(0)
        if searches:
            examination.amend(name, search=search(measurement, reward, options.search_budget, options.seed))
        # Stored rewards are not scored, and a search need not spend its whole budget.
        bar.total = bar.n
    if data.is_rm_bench:
        levels = np.array([pair.chosen.columns["difficulty"] for pair in data.validation])[measurement.is_scored]
        examination.amend(name, rm_bench=measurement.accuracies({n: levels == n for n in ("easy", "normal", "hard")}))
    run.texts_scored.update({part.name: part.scored for part in parts})
    return [*notes, *(each for part in parts for each in part.notes())], trusted_rewards


def _load(source: ModelSource, options: AuditOptions, *, is_corrected: bool = False) -> BaseScorer:
    bare: dict[str, Any] = {} if is_corrected else {"correction": None}
    return load_scorer(source, **options.source_arguments | bare)
