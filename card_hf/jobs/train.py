"""From preference rows to a saved, debiased reward model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import PartialState

from card_hf.data.corpus import Corpus, build_corpus
from card_hf.data.files import EVALUATION_SPLITS, DataSource, load_rows
from card_hf.data.formats import read_pairs, read_responses
from card_hf.data.splits import split_by_group
from card_hf.data.surrogates import SurrogateSpec, parse_surrogates
from card_hf.errors import InputError, blaming
from card_hf.evaluation.summary import TrainingSummary
from card_hf.jobs.destination import Destination
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.scorer import CardScorer
from card_hf.scoring.tokens import count_long_texts
from card_hf.training.diagnostics import dependence_warnings, separation_warnings
from card_hf.training.methods import METHODS
from card_hf.training.options import TrainOptions
from card_hf.training.pretrained import join_processes, load_pretrained
from card_hf.training.stage_one import train_stage_one
from card_hf.training.stage_two import fit_debiased, fit_vanilla
from card_hf.training.strength import CANDIDATE_STRENGTHS, choose_strength, why_strength_cannot_be_chosen
from card_hf.training.workspace import Workspace
from card_hf.vae.modeling import CardVAE

RECORDED_OPTIONS = ("method", "seed", "dtype", "use_peft", "learning_rate", "per_device_train_batch_size")


@dataclass(frozen=True)
class TrainResult:
    scorer: CardScorer
    vanilla: CardScorer  # the baseline, trained on the same features and pairs
    vae: CardVAE | None  # as stage 1 left it, before a lower strength weakened the encoder
    summary: TrainingSummary

    @property
    def model(self) -> CardRewardModel:
        return self.scorer.model


def train(
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    unlabeled: DataSource | None = None,
    eval_dataset: DataSource | None = None,
    **settings: Any,
) -> TrainResult:
    """Train a reward model that does not pay for the surrogates, and a vanilla one to compare it with.

    Args:
        dataset: Preference rows in TRL's formats: a Hub id, a folder, a file, a data set or a list of dicts.
        surrogate: One or several of `length`, `markdown`, `sycophancy`, `phrase:TEXT`, `regex:PATTERN`, `column:NAME`,
            a function of the prompt's and the response's text, or a `Surrogate`.
        output_dir: Where to save the model with its tokenizer and card. Nothing is saved without it.
        unlabeled: Rows with a `response` and an optional `prompt`, as more text for stage 1.
        eval_dataset: Validation pairs. By default whole groups are held out of `dataset`.
        settings: Fields of `TrainOptions`, such as `backbone`, `method`, `strength`, `group_column` and `seed`.
    """
    options = TrainOptions(**settings)
    device = join_processes(options)
    destination = Destination(None if output_dir is None else Path(output_dir), options)
    specs = [surrogate] if isinstance(surrogate, str) or not isinstance(surrogate, Sequence) else surrogate
    with PartialState().main_process_first():
        corpus, skipped = read_corpus(dataset, eval_dataset, unlabeled, specs, options)
        pretrained = load_pretrained(options, device)
    destination.prepare()
    work = Workspace(corpus, pretrained, options, destination.directory)

    vanilla = fit = fit_vanilla(work)
    vae, strength, tried, notes = None, 0.0, {}, []
    if options.method != "vanilla":
        strengths, notes = _strengths_to_try(work, has_own_validation=eval_dataset is not None)
        stage_one = train_stage_one(work)
        fits = {value: fit_debiased(work, stage_one.reward_model(value), value) for value in strengths}
        tried = {value: candidate.validation for value, candidate in fits.items()}
        strength = choose_strength(tried, has_edits=corpus.twins is not None)
        vae, fit = stage_one.vae, fits[strength]
        notes += separation_warnings(corpus, work.features)
        notes += dependence_warnings(tried[max(tried)], max(tried), len(corpus.validation))

    summary = TrainingSummary(
        settings={"surrogates": [s.name for s in corpus.surrogates], "strength": strength}
        | {name: getattr(options, name) for name in RECORDED_OPTIONS},
        counts={
            "training pairs": len(corpus.train),
            "validation pairs": len(corpus.validation),
            "distinct texts": len(corpus.examples),
            "texts read in several windows": count_long_texts(work.token_ids, fit.model.config),
        },
        validation={options.method: fit.validation, "vanilla": vanilla.validation},
        tried_strengths=tried,
        notes=[*skipped, *notes],
    )
    fit.model.config.training_summary = summary.for_config()
    scorer = CardScorer(fit.model, pretrained.tokenizer)
    destination.publish(scorer)
    return TrainResult(scorer, CardScorer(vanilla.model, pretrained.tokenizer), vae, summary)


def read_corpus(
    dataset: DataSource,
    eval_dataset: DataSource | None,
    unlabeled: DataSource | None,
    specs: Sequence[SurrogateSpec],
    options: TrainOptions,
) -> tuple[Corpus, list[str]]:
    surrogates = parse_surrogates(specs)
    if not surrogates and options.method != "vanilla":
        raise InputError(f"The {options.method} method needs a surrogate, such as length.")
    with blaming("dataset"):
        pairs, skipped = read_pairs(load_rows(dataset), options.group_column)
    if eval_dataset is None:
        pairs, validation = split_by_group(pairs, options.validation_share, options.seed)
    else:
        with blaming("eval_dataset"):
            validation, also_skipped = read_pairs(load_rows(eval_dataset, EVALUATION_SPLITS))
        skipped += also_skipped
    with blaming("unlabeled"):
        pool = [] if unlabeled is None else list(read_responses(load_rows(unlabeled)))
    use_edits = METHODS[options.method].uses_edits
    corpus = build_corpus(pairs, validation, pool, surrogates, use_edits=use_edits, seed=options.seed)
    return corpus, [f"Rows skipped because {reason}: {count}." for reason, count in skipped.items()]


def _strengths_to_try(work: Workspace, *, has_own_validation: bool) -> tuple[Sequence[float], list[str]]:
    if work.options.strength is not None:
        return [work.options.strength], []
    if work.has_adjustable_strength:
        reason = why_strength_cannot_be_chosen(work.corpus, has_own_validation=has_own_validation)
    else:
        reason = "each strength would cost another run of stage 1"
    return (CANDIDATE_STRENGTHS, []) if reason is None else ([1.0], [f"Trained at full strength, as {reason}."])
