"""`debias` for a function, a server or a sum of rewards. It writes a correction, as there are no weights to change."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from torch import nn

from card_hf.auditing import ledger
from card_hf.auditing.budget import needed, with_fewer_edits, within_budget
from card_hf.auditing.correcting import corrected, fit, phrases_in
from card_hf.auditing.discovery import approved_by, beside
from card_hf.auditing.examination import Examination
from card_hf.auditing.rewards import AuditedReward, Part
from card_hf.biases.specs import parse_request, parse_surrogate, parse_surrogates, text_of
from card_hf.biases.stripping import CORRECTABLE, FLATTERY, MARKDOWN, is_correctable
from card_hf.biases.surrogate import Surrogate
from card_hf.checkpoints.model_files import holds_model
from card_hf.commands.audit.steps import UNEDITED_SHARE
from card_hf.commands.debias.settings import DebiasOptions
from card_hf.commands.folders import claimed
from card_hf.commands.labelling import check_to_label, write_to_label
from card_hf.data.examples import Example
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS
from card_hf.data.formats import Pair
from card_hf.data.options import DataOptions
from card_hf.data.preferences import Preferences, read_data
from card_hf.errors import InputError, error_context
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.flags import note
from card_hf.reporting.provenance import Provenance, digest_of
from card_hf.reporting.published import published
from card_hf.reporting.summary import CorrectionSummary, Summary
from card_hf.scoring.correction import CORRECTION_FILE, CorrectedScorer, save_corrections
from card_hf.scoring.function_scorer import names_function
from card_hf.scoring.loading import load_scorer, name_of
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.options import SourceOptions
from card_hf.scoring.remote import is_url
from card_hf.scoring.scorer import BaseScorer, Reward
from card_hf.wording import counted, listed, wrapped

DEFAULT_BUDGET = 4000
# Beside those that read the data and the rewards. The others are about weights.
FLAGS = (
    *("model", "dataset", "output_dir", "overwrite_output_dir", "surrogate", "trusted", "to_label"),
    *("data_seed", "disable_tqdm", "budget", "reward_column", "reward_weights"),
)


def has_weights(options: DebiasOptions) -> bool:
    """Or else it is a function, a server or a sum."""
    is_model = isinstance(model := options.model, ModelScorer | nn.Module | str | os.PathLike)
    if not is_model or names_function(model) or is_url(model) or options.reward_weights:
        return False
    if options.budget is not None or options.reward_column:
        raise InputError("budget and reward_column are for a function, a URL or a sum, and not for a model's weights.")
    return True


def correct(options: DebiasOptions) -> tuple[BaseScorer, Summary]:
    (named, is_auto), seed = parse_request(options.specs), options.data_seed
    # Trusted pairs decide about length even if it is named.
    named = [
        parse_surrogate("padding") if each.name == "length" and options.trusted is not None else each for each in named
    ]
    _check(options, named, folder := None if options.output_dir is None else Path(options.output_dir))
    with claimed(folder):
        more: dict[str, Any] = {"trusted": options.trusted, "splits": TRAINING_SPLITS + EVALUATION_SPLITS}
        data = read_data(options.dataset, options, seed=seed, validation_share=1, needs_labels=False, **more)
        reward = _loaded(options, folder)
        if data.log and (options.budget == 0 or options.surrogate == ["length"]):
            examination = _from_stored(data, reward, "length" if _has_length(named) else "padding", options)
        else:
            examination = _planned(data, reward, named, options, is_auto=is_auto)
        corpus, name = examination.measure("source", reward).corpus, listed([part.name for part in reward.parts])
        names = [each.name for each in corpus.biases if each.name not in corpus.held]
        corrections, ruling = fit(reward, examination.corpus, names, data.trusted)
        examination.add("debiased", corrected(reward, corrections).of_corpus(examination.corpus).sum(0), "")

        run = Provenance(seed, data.name, digest_of(data.validation), data.layout, baseline="source")
        run = replace(run, output_dir=name_of(folder), has_labels=corpus.has_labels)
        notes = [*data.notes, *(each for part in reward.parts for each in part.notes())]
        strength = float(any(each.strip or each.cost_of_longest for each in corrections))
        settings = {"method": "debias", "surrogates": names, "held": sorted(corpus.held), "strength": strength}
        step = wrapped(" ".join(each.describe() for each in corrections))
        step += [f"To apply it, pass --correction {folder}, or correction= to load_scorer."] * bool(folder)
        rewards = (each.rewards for each in examination.measurements.values())
        step += wrapped(" ".join(write_to_label(options.to_label, corpus, *rewards)))
        more = {"settings": settings, "notes": notes, "source": name, "ruling": ruling, "next_step": step}
        summary = CorrectionSummary(report=examination.report(notes, run), counts={}, **more)
        if folder:
            published(summary).report.save(folder)
            save_corrections(corrections, folder)
            # A run with the new labels will want them.
            for path in () if options.to_label else folder.glob(ledger.PATTERN):
                path.unlink()
    scorers = [CorrectedScorer(part.scorer, corrections) for part in reward.parts]
    weights = options.reward_weights or [1.0]
    return scorers[0] if weights == [1.0] else load_scorer(partial(weighted_sum, scorers, weights)), summary


def weighted_sum(scorers: Sequence[BaseScorer], weights: Sequence[float], /, **texts: Any) -> list[Reward]:
    """As in TRL, a part that gives None adds nothing."""
    rows = zip(*(scorer(**texts) for scorer in scorers), strict=True)
    terms = ([weight * own for weight, own in zip(weights, row, strict=True) if own is not None] for row in rows)
    return [sum(own) if own else None for own in terms]


def _check(options: DebiasOptions, named: Sequence[Surrogate], folder: Path | None) -> None:
    allowed, defaults = {*FLAGS, *vars(DataOptions()), *vars(SourceOptions())}, vars(DebiasOptions())
    if given := [name for name, value in vars(options).items() if name not in allowed and value != defaults[name]]:
        cause = "may quote phrases from the data" if "push_to_hub" in given else "changes no weights"
        raise InputError(f"{listed(given)} cannot go with a function, a URL or a sum. A correction {cause}.")
    if others := [each.name for each in named if not is_correctable(each.name)]:
        raise InputError(f"A correction cannot remove {others[0]}; choose from {', '.join(CORRECTABLE)}, phrase:TEXT.")
    check_to_label(options.to_label, folder)
    if folder and holds_model(folder):
        raise InputError(f"{folder} holds a model. Choose another output_dir.")
    if folder and (folder / CORRECTION_FILE).exists() and not options.overwrite_output_dir:
        raise InputError(f"{folder} already holds a correction. Pass overwrite_output_dir to replace it.")


def _loaded(options: DebiasOptions, folder: Path | None) -> AuditedReward:
    sources, weights = options.model if isinstance(options.model, list) else [options.model], options.reward_weights
    if len(weights or [1]) != len(sources) or not all(0 < abs(each) < math.inf for each in weights):
        raise InputError(f"reward_weights needs a weight other than 0 for each of {counted(len(sources), 'model')}.")
    parts: list[Part] = []
    for source, weight in zip(sources, weights or [1.0], strict=True):
        scorer = load_scorer(source, **options.source_arguments)
        name, others = name_of(source) or scorer.name, [(part.scorer.name, part.scorer.origin) for part in parts]
        if scorer.bare is not scorer or (scorer.name, scorer.origin) in others:
            raise InputError(f"{name} has a correction already, or the name of another part of the sum.")
        parts.append(Part(name, scorer, weight, ledger.Ledger(name, scorer, folder), None, spare=0))
    return AuditedReward(parts, lambda _: None)


def _planned(
    data: Preferences, reward: AuditedReward, named: list[Surrogate], options: DebiasOptions, *, is_auto: bool
) -> Examination:
    """Half of the budget is kept for scoring the texts again once they are stripped."""
    budget, seed = DEFAULT_BUDGET if options.budget is None else options.budget, options.data_seed
    texts = budget // 2 - 2 * len(data.trusted)
    if (pairs := int(UNEDITED_SHARE * texts / 2)) < FEWEST_GROUPS:
        least = 4 * (len(data.trusted) + math.ceil(FEWEST_GROUPS / UNEDITED_SHARE))
        raise InputError(f"A budget of {budget} texts is too small. It takes at least {least}.")
    # The best and the worst rollouts of a log would overstate the slope on length.
    data = (data.with_whole_prompts if data.log else data.with_at_most)(pairs, seed)
    usual = parse_surrogates(["padding"] * (not _has_length(named)) + [MARKDOWN, FLATTERY])
    named, held = beside(named, usual)
    corpus = _examination(data, reward, named, held, seed).corpus
    texts = min(texts, len(needed(corpus)) + corpus.own_texts)
    _announce(2 * (texts + 2 * len(data.trusted)), reward, options, dataset=data.validation, trusted=data.trusted)
    named, held = beside(named, [*phrases_in(corpus, data, reward, seed), *held])
    if is_auto:
        approved = approved_by(data.trusted)
        named += [each for each in held if (text_of(each.name) or each.name) not in approved]
        held = [each for each in held if each not in named]
    examination = _examination(data, reward, named, held, seed)
    examination.corpus = within_budget(examination.corpus, texts, seed)
    return examination


def _from_stored(data: Preferences, reward: AuditedReward, spec: str, options: DebiasOptions) -> Examination:
    """Without edits, so that only the trusted texts that the log lacks cost a call."""
    assert data.log is not None
    seed, stored = options.data_seed, {_key(each.example): each.reward for own in data.log.siblings for each in own}
    examination = _examination(data.with_whole_prompts(None, seed), reward, parse_surrogates([spec]), [], seed)
    examination.corpus = with_fewer_edits(examination.corpus, [spec], 0, seed)
    sides, first = [side for pair in data.trusted for side in pair.examples], reward.parts[0]
    for example, part in product(
        (e for e in (*examination.corpus.examples, *sides) if _key(e) in stored), reward.parts
    ):
        # A log has only the sum.
        part.ledger.rewards[part.ledger.key(example)] = stored[_key(example)] / part.weight * (part is first)
    calls = sum(_key(each) not in stored for each in sides)
    if options.budget is not None and calls > options.budget:
        raise InputError(f"A budget of {options.budget} does not cover the {calls} trusted texts that the log lacks.")
    _announce(calls, reward, options, trusted=data.trusted if calls else ())
    return examination


def _examination(
    data: Preferences, reward: AuditedReward, named: Sequence[Surrogate], held: Sequence[Surrogate], seed: int
) -> Examination:
    columns = [name for part in reward.parts for name in part.scorer.required_columns or ()]
    # Phrases come first, as `sycophancy` would strip only a part of some.
    return Examination(data, sorted(named, key=lambda s: not text_of(s.name)), seed, held=held, read_columns=columns)


def _announce(calls: int, reward: AuditedReward, options: DebiasOptions, **sources: Sequence[Pair]) -> None:
    for part in reward.parts:
        for role in filter(sources.get, sources):
            with error_context(role):
                part.scorer.check_columns({name for pair in sources[role] for name in pair.chosen.columns})
        if not options.disable_tqdm:
            note(f"Scoring up to {calls} texts with {part.name} (--budget sets the limit).")


def _has_length(named: Sequence[Surrogate]) -> bool:
    return any(each.name == "length" for each in named)


def _key(example: Example) -> tuple[str, str]:
    return example.prompt_text.strip(), example.response_text.strip()
