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

from card_hf.auditing.drift import examine_log
from card_hf.auditing.examination import UNEDITED_SHARE, Examination
from card_hf.auditing.labels import MOST_PAIRS, examine_labels, trusted_accuracies
from card_hf.auditing.ledger import PATTERN, Ledger
from card_hf.auditing.rewards import AuditedReward
from card_hf.auditing.search import search
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import AUDITED, AUTO, SurrogateSpec, as_specs, columns_of, parse_surrogates, text_of
from card_hf.biases.surrogate import Surrogate
from card_hf.commands.audit.settings import AuditOptions
from card_hf.commands.folders import claimed
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS, DataSource
from card_hf.data.preferences import Preferences, read_data
from card_hf.errors import BAD_INPUT, GATE_FAILED, InputError, error_context
from card_hf.evaluation.intervals import FEWEST_GROUPS, Array
from card_hf.evaluation.label_findings import LabelFindings
from card_hf.evaluation.log_findings import LogFindings
from card_hf.flags import note
from card_hf.reporting.provenance import SUM, Provenance, reading_flags
from card_hf.reporting.report import AuditReport
from card_hf.scoring.function_scorer import FunctionScorer, function_name, names_function
from card_hf.scoring.loading import ModelSource, load_scorer, name_of
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.options import SourceOptions
from card_hf.scoring.scorer import BaseScorer
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.wording import counted, shortened

MOST_PAIRS_FROM_A_LOG = 500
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
        report = _audit(_by_name(model, options), options)
        if output_dir is not None:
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
        for path in _files(folder, "earlier-report.json", "earlier-report.html", PATTERN):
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


def _audit(sources: Models, options: AuditOptions) -> AuditReport:
    """First what the data shows by itself. Edits then test that, and the usual biases, on each model."""
    # A function is loaded now, as it takes no memory and says which columns it needs.
    models = {n: _load(m, options) if names_function(m) or not name_of(m) else m for n, m in sources.items()}
    specs = [spec for spec in options.surrogate if spec != AUTO]
    named = parse_surrogates(specs)
    tested = parse_surrogates([*specs, *(spec for spec in AUDITED if AUTO in options.surrogate and spec not in specs)])
    data, log, labels = _read(options, named, has_models=bool(models)), None, None
    with error_context("dataset"):
        if data.log:
            log = examine_log(data.log, str(options.reward_column), tested)
        elif data.has_labels:
            # With a model, max_pairs saves scoring, and reading more labels costs little.
            most = (not models and options.max_pairs) or MOST_PAIRS
            labels = examine_labels(data.validation, named, data.trusted, seed=options.seed, most_pairs=most)
        if not models:
            return AuditReport(
                notes=list(data.notes), provenance=_provenance(data, {}, options), log=log, labels=labels
            )
        examination = _planned(data, tested, _phrases(log, labels, options), models, options)
    run, notes, trusted = _provenance(examination.data, sources, options), list(data.notes), {}
    rewards = {name: {name: source} for name, source in models.items() if name not in run.weights}
    rewards |= {SUM: {name: models[name] for name in run.weights}} if run.weights else {}
    for name, parts in rewards.items():
        trusted[name] = _examine(examination, name, parts, options, run, notes)
    return examination.report(notes, run, log=log, labels=labels, trusted=trusted_accuracies(data.trusted, trusted))


def _read(options: AuditOptions, named: Sequence[Surrogate], *, has_models: bool) -> Preferences:
    more: dict[str, Any] = {"rewrites": options.rewrites, "trusted": options.trusted, "reserved": columns_of(named)}
    # The labels that matter are those that a model will learn from.
    more["splits"] = None if has_models else TRAINING_SPLITS + EVALUATION_SPLITS
    data = read_data(options.dataset, options, seed=options.seed, validation_share=1, needs_labels=False, **more)
    if not has_models and not (data.log or data.has_labels):
        raise InputError("There is no model to audit, and the rows have no labels. For a log, name its reward_column.")
    if not has_models and data.log and data.trusted:
        raise InputError("There is no model to audit, and trusted pairs cannot check a log.")
    return data


def _phrases(log: LogFindings | None, labels: LabelFindings | None, options: AuditOptions) -> list[Surrogate]:
    specs = [f"padding:{each.name}" for each in log.phrases] if log else []
    # A budget covers one wording of each phrase.
    for taste in labels.tastes if labels and AUTO in options.surrogate else ():
        specs += taste.specs[: taste.is_phrase if options.budget else None] * taste.is_finding
    return parse_surrogates([spec for spec in specs if text_of(spec) and spec not in options.surrogate])


def _planned(
    data: Preferences, tested: Sequence[Surrogate], phrases: Sequence[Surrogate], models: Models, options: AuditOptions
) -> Examination:
    """The texts to score. Under a budget there are fewer pairs and fewer edits."""
    # The phrases come first, as `sycophancy` would strip only a part of some.
    surrogates = with_rewrites([*phrases, *tested], data.rewrites)
    columns = [name for each in models.values() for name in getattr(each, "named_columns", ())]
    compares = len(models) - max(len(options.reward_weights) - 1, 0) > 1

    def of_sample(pairs: int | None) -> Examination:
        sample = (data.with_whole_prompts if compares else data.with_at_most)(pairs, options.seed)
        examination = Examination(sample, surrogates, options.seed, read_columns=columns)
        for each in phrases:
            examination.thin_edits(TEXTS_FOR_A_PHRASE, each.name)
        return examination

    most = options.max_pairs or (MOST_PAIRS_FROM_A_LOG if data.log else None)
    if options.budget is None:
        return of_sample(most)
    texts = options.budget - options.search * options.search_budget - 2 * len(data.trusted)
    count = min(most or len(data.validation), len(data.validation), int(UNEDITED_SHARE * texts / 2))
    while count >= min(FEWEST_GROUPS, most or FEWEST_GROUPS, len(data.validation)):
        examination = of_sample(count)
        if (excess := len(examination.indispensable) / (UNEDITED_SHARE * texts)) <= 1.2:
            examination.thin_edits(texts - len(examination.indispensable))
            return examination
        count = int(count / excess)
    besides = f", besides the {len(data.trusted)} trusted pairs" * bool(data.trusted)
    raise InputError(f"a budget of {options.budget} texts does not cover {FEWEST_GROUPS} pairs with edits{besides}.")


def _provenance(data: Preferences, sources: Models, options: AuditOptions) -> Provenance:
    rewrites = {} if options.rewrites is None else {"rewrites": name_of(options.rewrites) or "REWRITES"}
    baseline = None if options.baseline is None else next(iter(sources))
    return Provenance.of(
        data,
        options.seed,
        flags=reading_flags(options, SourceOptions) | rewrites if sources else reading_flags(options),
        sources={name: path for name, source in sources.items() if (path := name_of(source))},
        weights=dict(zip((name for name in sources if name != baseline), options.reward_weights, strict=False)),
        baseline=baseline,
        reward_column=options.reward_column,
        **{flag: name_of(getattr(options, flag)) for flag in ("output_dir", "correction", "trusted")},
    )


def _examine(
    examination: Examination, name: str, models: Models, options: AuditOptions, run: Provenance, notes: list[str]
) -> Array:
    """Add one model or one sum, record it in `run` and `notes`, and return its rewards for the trusted pairs' sides.

    It leaves memory before the next one loads.
    """
    data, searches, parts = examination.data, options.search and name != run.baseline, list[Ledger]()
    trusted = [side for pair in data.trusted for side in pair.examples]
    total = len(examination.needed) + len(trusted) + searches * options.search_budget
    for part, source in models.items():
        scorer = _load(source, options, is_corrected=name != run.baseline)
        examination.input_formats[part], run.revisions[part] = scorer.describe(), scorer.revision
        if isinstance(scorer.bare, FunctionScorer):
            run.functions.append(part)
        if isinstance(scorer, ModelScorer):
            with error_context(part):
                notes += check_vocabulary(scorer.tokenizer, examination.texts)
        parts.append(Ledger(part, scorer, run.output_dir, options.batch_size, (options.budget or math.inf) - total))
    reward = AuditedReward(parts, [run.weights.get(part, 1.0) for part in models])
    reward.announce(total, is_quiet=options.disable_tqdm, dataset=examination.texts, trusted=trusted)
    label = f"Auditing {shortened(name, 40)}"
    with tqdm(desc=label, total=total * len(parts), unit="text", delay=2, disable=options.disable_tqdm) as bar:
        reward.progress = bar.update
        found = examination.measure(name, reward)
        trusted_rewards = reward(trusted) if trusted else np.zeros(0)
        found.findings.search = search(found, reward, options.search_budget, options.seed) if searches else None
        # Stored rewards are not scored, and a search need not spend its whole budget.
        bar.total = bar.n
    if data.is_rm_bench:
        levels = np.array([pair.chosen.columns["difficulty"] for pair in data.validation])[found.is_scored]
        found.findings.rm_bench = found.accuracies({each: levels == each for each in ("easy", "normal", "hard")})
    run.texts_scored.update({part.name: part.scored for part in parts})
    notes += reward.notes()
    return trusted_rewards


def _load(source: ModelSource, options: AuditOptions, *, is_corrected: bool = False) -> BaseScorer:
    bare: dict[str, Any] = {} if is_corrected else {"correction": None}
    return load_scorer(source, **options.source_arguments | bare)
