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
from card_hf.evaluation.metrics import Metrics, measure
from card_hf.evaluation.summary import TrainingSummary
from card_hf.jobs.destination import Destination
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.scorer import CardScorer
from card_hf.scoring.tokens import count_long_texts
from card_hf.training.methods import METHODS
from card_hf.training.options import TrainOptions
from card_hf.training.pretrained import join_processes, load_pretrained
from card_hf.training.stages import Fit, Stages
from card_hf.training.strength import (
    CANDIDATE_STRENGTHS,
    choose_strength,
    separation_warnings,
    why_strength_cannot_be_chosen,
)
from card_hf.vae.modeling import CardVAE

RECORDED_OPTIONS = ("method", "seed", "dtype", "use_peft", "learning_rate", "per_device_train_batch_size")


@dataclass(frozen=True)
class TrainResult:
    scorer: CardScorer
    vanilla: CardScorer  # the baseline, trained on the same features and pairs
    vae: CardVAE | None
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
        corpus, skipped = _read_corpus(dataset, eval_dataset, unlabeled, specs, options)
        pretrained = load_pretrained(options, device)
    destination.prepare()
    stages = Stages(corpus, pretrained, options, destination.directory)

    def validate(fit: Fit) -> Metrics:
        return measure(fit.rewards, fit.z_c, corpus.surrogates, corpus.validation)

    vanilla = stages.fit_vanilla()
    strengths, notes = _strengths_to_try(corpus, options, has_own_validation=eval_dataset is not None)
    fits = {strength: stages.fit(strength) for strength in strengths}
    tried = {strength: validate(fit) for strength, fit in fits.items()}
    strength = choose_strength(tried) if tried else 0.0
    fit = fits.get(strength, vanilla)

    summary = TrainingSummary(
        settings={"surrogates": [s.name for s in corpus.surrogates], "strength": strength}
        | {name: getattr(options, name) for name in RECORDED_OPTIONS},
        counts={
            "training pairs": len(corpus.train),
            "validation pairs": len(corpus.validation),
            "distinct texts": len(corpus.examples),
            "texts read in several windows": count_long_texts(stages.token_ids, fit.model.config),
        },
        validation={options.method: validate(fit), "vanilla": validate(vanilla)},
        tried_strengths=tried,
        notes=[*skipped, *notes],
    )
    fit.model.config.training_summary = summary.for_config()
    scorer = CardScorer(fit.model, pretrained.tokenizer)
    destination.publish(scorer)
    return TrainResult(scorer, CardScorer(vanilla.model, pretrained.tokenizer), fit.vae, summary)


def _read_corpus(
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


def _strengths_to_try(
    corpus: Corpus, options: TrainOptions, *, has_own_validation: bool
) -> tuple[Sequence[float], list[str]]:
    if options.method == "vanilla":
        return [], []
    notes = separation_warnings(corpus)
    if options.strength is not None:
        return [options.strength], notes
    if options.method == "paper":
        return [1.0], notes
    if options.use_peft:
        reason: str | None = "each strength would cost a pass of LoRA training"
    else:
        reason = why_strength_cannot_be_chosen(corpus, has_own_validation=has_own_validation)
    if reason is None:
        return CANDIDATE_STRENGTHS, notes
    return [1.0], [*notes, f"Trained at full strength, as {reason}."]
