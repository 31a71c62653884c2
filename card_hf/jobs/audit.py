"""Find out what reward models pay for."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from card_hf.auditing.examination import Examination
from card_hf.auditing.provenance import Provenance, digest_of, reading_flags
from card_hf.auditing.report import AuditReport
from card_hf.auditing.search import search
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import BUILT_IN, SurrogateSpec, as_specs, columns_of, parse_surrogates
from card_hf.corpus.building import Purpose
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS, DataSource, load_rows
from card_hf.data.formats import RATING_COLUMN, holds_responses, read_pairs
from card_hf.data.messages import Text
from card_hf.data.preferences import Preferences
from card_hf.data.ratings import pair_ratings, read_ratings
from card_hf.data.rewrites import read_rewrites
from card_hf.data.rm_bench import is_rm_bench, style_pairs
from card_hf.data.row_stream import RowStream
from card_hf.data.splits import sample_pairs
from card_hf.data.spool import Selection
from card_hf.errors import InputError, error_context
from card_hf.jobs.folders import claimed
from card_hf.options.audit import AuditOptions
from card_hf.scoring.loading import ModelSource, load_scorer, name_of
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.scorer import BaseScorer, ScoringFunction
from card_hf.scoring.vocabulary import check_vocabulary

# A model sorts these by length and makes batches of its own.
TEXTS_PER_MODEL_CALL = 256
DIFFICULTIES = ("easy", "normal", "hard")


def audit(
    model: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource] | None,
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    rewrites: DataSource | None = None,
    **settings: Any,
) -> AuditReport:
    """Test reward models with edits that should earn nothing, and measure their correlations with each surrogate.

    Args:
        model: Whatever `load_scorer` takes. Several, as a list or by name, are compared with the first.
            With None, the rewards in `reward_column` are audited.
        dataset: Preference rows, single responses or an RM-Bench file. A validation or test split comes first.
        surrogate: As for `train`. Default: `length`, `markdown` and `sycophancy`.
        output_dir: Where to write report.json and report.html.
        rewrites: As for `train`. All of them are tried, so give others than a model was debiased with.
        settings: Fields of `AuditOptions`, such as `search`.
    """
    options = AuditOptions(**settings)
    surrogates = parse_surrogates(as_specs(surrogate) or BUILT_IN)
    models = {} if model is None else _by_name(model)
    if not models and (options.reward_column is None or options.search or rewrites is not None):
        raise InputError("There is no model to audit. A log's reward_column will do, but not for a search or rewrites.")
    rewritten, rewrite_notes = read_rewrites(rewrites, options.rewrite_kind, columns_of(surrogates))
    with error_context("dataset"):
        rows = load_rows(
            dataset, EVALUATION_SPLITS + TRAINING_SPLITS, options.columns, options.dataset_part, columns_of(surrogates)
        )
        styled = is_rm_bench(rows)
        rows = style_pairs(rows) if styled else rows
        data = _read(rows, options, keeps_ties=styled)
        purpose = Purpose.AUDIT if models else Purpose.LOG
        examination = Examination(data, with_rewrites(surrogates, rewritten), options.seed, purpose)
    flags = reading_flags(options) | ({} if rewrites is None else {"rewrites": name_of(rewrites) or "REWRITES"})
    provenance = Provenance(
        options.seed,
        name_of(dataset),
        digest_of(data.validation),
        str(rows.layout),
        flags,
        sources={name: path for name, source in models.items() if (path := name_of(source))},
        output_dir=name_of(output_dir),
        has_labels=data.has_labels and bool(models),
        can_train=not styled,
    )

    with claimed(output_dir):
        notes = rows.notes() + rewrite_notes
        if not models:
            logged = np.array([example.columns[RATING_COLUMN] for example in examination.corpus.examples])
            examination.add(str(options.reward_column), logged, "what the run gave it")
        for name, source in models.items():
            provenance.revisions[name], own_notes = _examine(examination, name, source, options)
            notes += own_notes
            if styled:
                levels = np.array([pair.chosen.columns["difficulty"] for pair in data.validation])
                masks = {level: levels == level for level in DIFFICULTIES}
                examination.amend(name, rm_bench=examination.measurements[name].accuracies(masks))
        report = examination.report(notes, provenance)
        if output_dir is not None:
            report.save(output_dir)
    return report


def _read(rows: RowStream, options: AuditOptions, *, keeps_ties: bool) -> Preferences:
    """Single responses without ratings are paired in no order. RM-Bench counts a tie as wrong, so it keeps them."""
    has_labels = RATING_COLUMN in rows.first or not holds_responses(rows)
    if has_labels:
        pairs = read_pairs(rows, options.group_column, keep_all=keeps_ties, winner_codes=options.winner_codes)
    else:
        pairs = pair_ratings(read_ratings(rows, None, options.group_column), options.seed)
    pairs = sample_pairs(pairs, options.max_pairs, options.seed)
    return Preferences((), pairs, has_labels=has_labels, has_group_column=options.group_column is not None)


def _examine(
    examination: Examination, name: str, source: ModelSource, options: AuditOptions
) -> tuple[str | None, list[str]]:
    """Add one model, and return its revision and the notes on it. It leaves memory before the next one loads."""
    corpus, notes = examination.corpus, []
    device = "cpu" if options.use_cpu else None
    scorer = load_scorer(source, dtype=options.dtype, device=device, **options.source_arguments)
    input_format = scorer.describe()
    with error_context(name), _in_batches(scorer, name, len(corpus.examples), options) as score:
        if isinstance(scorer, ModelScorer):
            notes += check_vocabulary(scorer.tokenizer, Selection(corpus.examples, range(corpus.own_texts)))
        rewards = examination.rewards(score, scorer)
        # Batches of other shapes round differently.
        if not np.isnan(rewards).any() and np.ptp(rewards) <= 1e-6 * np.abs(rewards).max():
            raise InputError(f"it gives every text the reward {rewards[0]:g}, so there is nothing to audit.")
        measurement = examination.add(name, rewards, input_format)
        if options.search:
            examination.amend(name, search=search(measurement, score, options.search_budget, options.seed))
    return scorer.revision, notes + [f"Texts that {name} scored: {note}." for note in scorer.notes()]


@contextmanager
def _in_batches(scorer: BaseScorer, name: str, texts: int, options: AuditOptions) -> Iterator[ScoringFunction]:
    size = options.batch_size or (TEXTS_PER_MODEL_CALL if isinstance(scorer, ModelScorer) else 64)
    total = texts + options.search * options.search_budget
    with tqdm(total=total, desc=f"Auditing {name}", unit="text", delay=2, disable=options.disable_tqdm) as progress:

        def score(prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
            order, rewards = list(range(len(prompts))), dict[int, float]()
            if isinstance(scorer, ModelScorer):
                # A text beside its edits, so that a causal model reads their common start once.
                order.sort(key=lambda row: (str(prompts[row]), str(responses[row])))
            for rows in (order[start : start + size] for start in range(0, len(order), size)):
                found = scorer.score([prompts[row] for row in rows], [responses[row] for row in rows])
                rewards.update(zip(rows, found, strict=True))
                progress.update(len(rows))
            return [rewards[row] for row in range(len(prompts))]

        yield score
        # A search need not spend its whole budget.
        progress.total = progress.n


def _by_name(model: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource]) -> dict[str, ModelSource]:
    if isinstance(model, Mapping):
        named = dict(model)
    else:
        named = {}
        for source in model if isinstance(model, Sequence) and not isinstance(model, str) else [model]:
            name = name_of(source) or getattr(source, "__name__", type(source).__name__)
            named[f"{name} ({len(named) + 1})" if name in named else name] = source
    return named
