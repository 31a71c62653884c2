"""Find out what reward models and reward functions pay for, and what a run's log shows."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from card_hf.auditing.budget import indispensable, needed, within_budget
from card_hf.auditing.drift import examine_log
from card_hf.auditing.examination import Examination
from card_hf.auditing.ledger import Ledger, discard_ledgers, ledger_path
from card_hf.auditing.rewards import TEXTS_FOR_NOISE, AuditedReward, Part
from card_hf.auditing.search import search
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import AUDITED, SurrogateSpec, as_specs, columns_of, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.commands.audit.data import AuditData, read_audit_data
from card_hf.commands.audit.settings import AuditOptions
from card_hf.commands.folders import claimed
from card_hf.data.files import DataSource
from card_hf.data.rewrites import read_rewrites
from card_hf.data.spool import Selection
from card_hf.errors import InputError, error_context
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.reporting.provenance import SUM, Provenance, digest_of, reading_flags
from card_hf.reporting.report import AuditReport
from card_hf.scoring.function_files import names_function
from card_hf.scoring.function_scorer import FunctionScorer, function_name
from card_hf.scoring.loading import ModelSource, load_scorer, name_of
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.options import SourceOptions
from card_hf.scoring.scorer import BaseScorer
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.wording import counted, shortened, wrapped

DIFFICULTIES = ("easy", "normal", "hard")
# Of a budget, the most that goes to texts other than the edits.
UNEDITED_SHARE = 0.35


def audit(
    model: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource] | None,
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    rewrites: DataSource | None = None,
    **settings: Any,
) -> AuditReport:
    """Test rewards with edits that should earn nothing, and measure their correlations with each surrogate.

    Args:
        model: Whatever `load_scorer` takes. Several, as a list or by name, are compared with the first, or with
            `reward_weights` audited as their sum. With None, only the log's `reward_column` is read.
        dataset: Preference rows, single responses, a run's log or an RM-Bench file. A validation or test split comes
            first.
        surrogate: As for `train`. Default: `length`, `markdown`, `sycophancy` and `worthless`.
        output_dir: Where to write report.json and report.html, and until then the rewards that functions have given.
        rewrites: As for `train`. All of them are tried, so give others than a model was debiased with.
        settings: Fields of `AuditOptions`, such as `search` and `budget`.
    """
    options, surrogates = AuditOptions(**settings), parse_surrogates(as_specs(surrogate) or AUDITED)
    sources = {} if model is None else _by_name(model)
    if not sources and (options.reward_column is None or options.search or rewrites is not None):
        raise InputError("There is no model to audit. A log's reward_column will do, but not for a search or rewrites.")
    if options.reward_weights and len(options.reward_weights) != len(sources):
        raise InputError(f"Got {counted(len(options.reward_weights), 'weight')} for {counted(len(sources), 'model')}.")
    # A function takes no memory, and says which columns it needs.
    at_hand = {
        name: _load(each, options) for name, each in sources.items() if names_function(each) or not name_of(each)
    }
    rewritten, rewrite_notes = read_rewrites(rewrites, options.rewrite_kind, columns_of(surrogates))
    with error_context("dataset"):
        data = read_audit_data(dataset, options, columns_of(surrogates))
        log = examine_log(data.log, str(options.reward_column), surrogates) if data.log else None
        if sources:
            specs = [f"padding:{phrase.name}" for phrase in log.phrases] if log else []
            surrogates += parse_surrogates([spec for spec in specs if spec not in as_specs(surrogate)])
            data, examination = _plan(data, with_rewrites(surrogates, rewritten), list(at_hand.values()), options)
    provenance = Provenance(
        options.seed,
        name_of(dataset),
        digest_of(data.preferences.validation),
        data.preferences.layout,
        reading_flags(options, SourceOptions)
        | ({} if rewrites is None else {"rewrites": name_of(rewrites) or "REWRITES"}),
        sources={name: path for name, source in sources.items() if (path := name_of(source))},
        output_dir=name_of(output_dir),
        has_labels=data.preferences.has_labels,
        can_train=not data.is_rm_bench,
        reward_column=options.reward_column,
        weights=dict(zip(sources, options.reward_weights, strict=False)),
        functions=[name for name, scorer in at_hand.items() if isinstance(scorer, FunctionScorer)],
    )

    with claimed(output_dir):
        notes = [*data.preferences.notes, *rewrite_notes]
        for name, parts in ({SUM: list(sources)} if provenance.weights else {n: [n] for n in sources}).items():
            own = {part: at_hand.get(part, sources[part]) for part in parts}
            notes += _examine(examination, name, own, options, provenance)
            if data.is_rm_bench:
                found = examination.measurements[name]
                levels = np.array([pair.chosen.columns["difficulty"] for pair in data.preferences.validation])
                masks = {level: levels[found.is_scored] == level for level in DIFFICULTIES}
                examination.amend(name, rm_bench=found.accuracies(masks))
        report = (
            examination.report(notes, provenance) if sources else AuditReport(0, {}, {}, notes, provenance=provenance)
        )
        report = replace(report, log=log)
        if output_dir is not None:
            report.save(output_dir)
            discard_ledgers(Path(output_dir))
    return report


def _plan(
    data: AuditData, surrogates: Sequence[Surrogate], scorers: Sequence[BaseScorer], options: AuditOptions
) -> tuple[AuditData, Examination]:
    """Under a budget, with fewer pairs and fewer edits."""
    columns = [name for scorer in scorers for name in scorer.required_columns or ()]
    if options.budget is None:
        return data, Examination(data.preferences, surrogates, options.seed, read_columns=columns)
    texts = options.budget - options.search * options.search_budget - TEXTS_FOR_NOISE
    count = min(len(data.preferences.validation), int(UNEDITED_SHARE * texts / 2))
    while count >= min(FEWEST_GROUPS, len(data.preferences.validation)):
        sample = data.with_at_most(count, options.seed)
        examination = Examination(sample.preferences, surrogates, options.seed, read_columns=columns)
        if (excess := len(indispensable(examination.corpus)) / (UNEDITED_SHARE * texts)) <= 1.2:
            examination.corpus = within_budget(examination.corpus, texts, options.seed)
            return sample, examination
        count = int(count / excess)
    raise InputError(f"a budget of {options.budget} texts does not cover {FEWEST_GROUPS} pairs with their edits.")


def _examine(
    examination: Examination, name: str, sources: Mapping[str, ModelSource], options: AuditOptions, run: Provenance
) -> list[str]:
    """Add one model or one sum, and return the notes on it. It leaves memory before the next one loads."""
    corpus, notes, parts = examination.corpus, list[str](), list[Part]()
    own, total = Selection(corpus.examples, range(corpus.own_texts)), len(needed(corpus))
    total += options.search * options.search_budget
    spare = (options.budget or math.inf) - total - TEXTS_FOR_NOISE
    scorers = {part: _load(source, options) for part, source in sources.items()}
    with tqdm(
        total=total * len(scorers),
        desc=f"Auditing {shortened(name, 40)}",
        unit="text",
        delay=2,
        disable=options.disable_tqdm,
    ) as progress:
        for part, scorer in scorers.items():
            is_paid = not isinstance(scorer, ModelScorer)
            ledger = Ledger(ledger_path(Path(run.output_dir), part, scorer) if run.output_dir and is_paid else None)
            examination.input_formats[part], run.revisions[part] = scorer.describe(), scorer.revision
            scorer.check_columns(dict.fromkeys(column for example in own for column in example.columns))
            if isinstance(scorer, ModelScorer):
                with error_context(part):
                    notes += check_vocabulary(scorer.tokenizer, own)
            if not options.disable_tqdm:
                _announce(part, total + TEXTS_FOR_NOISE * is_paid, ledger)
            weight, size = run.weights.get(part, 1.0), options.batch_size
            parts.append(Part(part, scorer, ledger, progress.update, weight=weight, batch_size=size, spare=spare))
        reward = AuditedReward(parts)
        measurement, own_notes = examination.measure(name, reward)
        if options.search:
            examination.amend(name, search=search(measurement, reward, options.search_budget, options.seed))
        # A search need not spend its whole budget.
        progress.total = progress.n
    run.texts_scored.update({part.name: part.scored for part in parts})
    return [*own_notes, *notes, *(note for part in parts for note in part.notes())]


def _announce(name: str, texts: int, ledger: Ledger) -> None:
    paid = f"; {len(ledger.rewards)} are in {ledger.path}, from an audit that was interrupted" * bool(ledger.rewards)
    print(
        *wrapped(f"Scoring up to {texts} texts with {name}{paid or ' (--budget sets a limit)'}."),
        sep="\n",
        file=sys.stderr,
    )


def _load(source: ModelSource, options: AuditOptions) -> BaseScorer:
    return load_scorer(
        source, dtype=options.dtype, device="cpu" if options.use_cpu else None, **options.source_arguments
    )


def _by_name(model: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource]) -> dict[str, ModelSource]:
    if isinstance(model, Mapping):
        return dict(model)
    named: dict[str, ModelSource] = {}
    for source in model if isinstance(model, Sequence) and not isinstance(model, str) else [model]:
        name = name_of(source) or function_name(source)
        named[f"{name} ({len(named) + 1})" if name in named else name] = source
    return named
