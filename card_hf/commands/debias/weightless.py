"""`debias` for a function, a server or a sum of rewards. It writes a correction, as there are no weights to change."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from card_hf.auditing.correcting import fit, phrases_in
from card_hf.auditing.discovery import approved_by, beside
from card_hf.auditing.examination import UNEDITED_SHARE, Examination
from card_hf.auditing.ledger import PATTERN, Ledger
from card_hf.auditing.rewards import AuditedReward
from card_hf.biases.specs import parse_request, parse_surrogate, parse_surrogates, text_of
from card_hf.biases.stripping import CORRECTABLE, FLATTERY, MARKDOWN, is_correctable
from card_hf.biases.surrogate import Surrogate
from card_hf.checkpoints.model_files import holds_model
from card_hf.commands.debias.settings import DebiasOptions
from card_hf.commands.folders import claimed
from card_hf.commands.labelling import check_to_label, write_to_label
from card_hf.data.examples import Example
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS
from card_hf.data.options import DataOptions
from card_hf.data.preferences import Preferences, read_data
from card_hf.errors import InputError
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.reporting.provenance import Provenance
from card_hf.reporting.published import published
from card_hf.reporting.summary import CORRECTION, Summary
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
    if options.trusted is not None:
        named = [parse_surrogate("padding") if each.name == "length" else each for each in named]
    _check(options, named, folder := name_of(options.output_dir))
    with claimed(folder):
        more: dict[str, Any] = {"trusted": options.trusted, "splits": TRAINING_SPLITS + EVALUATION_SPLITS}
        data = read_data(options.dataset, options, seed=seed, validation_share=1, needs_labels=False, **more)
        reward = _loaded(options, folder)
        if data.log and (options.budget == 0 or options.surrogate == ["length"]):
            examination = _from_stored(data, reward, "length" if _has_length(named) else "padding", options)
        else:
            examination = _planned(data, reward, named, options, is_auto=is_auto)
        corpus = (source := examination.measure("source", reward)).corpus
        names = [each.name for each in corpus.biases if each.name not in corpus.held]
        corrections, ruling = fit(reward, examination, names)
        result = examination.add("debiased", examination.by_part(replace(reward, corrections=corrections)).sum(0))

        run = Provenance.of(data, seed, baseline="source", output_dir=folder, has_labels=corpus.has_labels)
        report = examination.report([*data.notes, *reward.notes()], run)
        strength = float(any(each.strip or each.cost_of_longest for each in corrections))
        settings = {"method": CORRECTION, "surrogates": names, "held": sorted(corpus.held), "strength": strength}
        step = wrapped(" ".join(each.describe() for each in corrections))
        step += [f"To apply it, pass --correction {folder}, or correction= to load_scorer."] * bool(folder)
        step += write_to_label(options.to_label, corpus, [source.rewards, result.rewards], reward.columns)
        more = {"source": listed([part.name for part in reward.parts]), "ruling": ruling, "next_step": step}
        summary = Summary(report=report, settings=settings, counts={}, notes=report.notes, **more)
        if folder:
            published(summary).report.save(folder)
            save_corrections(corrections, Path(folder))
            # A run with the new labels will want them.
            for path in () if options.to_label else Path(folder).glob(PATTERN):
                path.unlink()
    scorers, weights = [CorrectedScorer(part.scorer, corrections) for part in reward.parts], reward.weights
    return scorers[0] if weights == [1.0] else load_scorer(partial(weighted_sum, scorers, weights)), summary


def weighted_sum(scorers: Sequence[BaseScorer], weights: Sequence[float], /, **texts: Any) -> list[Reward]:
    """As in TRL, a part that gives None adds nothing."""
    rows = zip(*(scorer(**texts) for scorer in scorers), strict=True)
    terms = ([weight * own for weight, own in zip(weights, row, strict=True) if own is not None] for row in rows)
    return [sum(own) if own else None for own in terms]


def _check(options: DebiasOptions, named: Sequence[Surrogate], folder: str | None) -> None:
    allowed, defaults = {*FLAGS, *vars(DataOptions()), *vars(SourceOptions())}, vars(DebiasOptions())
    if given := [name for name, value in vars(options).items() if name not in allowed and value != defaults[name]]:
        cause = "may quote phrases from the data" if "push_to_hub" in given else "changes no weights"
        raise InputError(f"{listed(given)} cannot go with a function, a URL or a sum. A correction {cause}.")
    if others := [each.name for each in named if not is_correctable(each.name)]:
        raise InputError(f"A correction cannot remove {others[0]}; choose from {', '.join(CORRECTABLE)}, phrase:TEXT.")
    check_to_label(options.to_label, folder)
    if folder and holds_model(Path(folder)):
        raise InputError(f"{folder} holds a model. Choose another output_dir.")
    if folder and Path(folder, CORRECTION_FILE).exists() and not options.overwrite_output_dir:
        raise InputError(f"{folder} already holds a correction. Pass overwrite_output_dir to replace it.")


def _loaded(options: DebiasOptions, folder: str | None) -> AuditedReward:
    sources, weights = options.model if isinstance(options.model, list) else [options.model], options.reward_weights
    if len(weights or [1]) != len(sources) or not all(0 < abs(each) < math.inf for each in weights):
        raise InputError(f"reward_weights needs a weight other than 0 for each of {counted(len(sources), 'model')}.")
    parts: list[Ledger] = []
    for source in sources:
        scorer = load_scorer(source, **options.source_arguments)
        name, others = name_of(source) or scorer.name, [(part.scorer.name, part.scorer.origin) for part in parts]
        if scorer.bare is not scorer or (scorer.name, scorer.origin) in others:
            raise InputError(f"{name} has a correction already, or the name of another part of the sum.")
        parts.append(Ledger(name, scorer, folder))
    return AuditedReward(parts, weights or [1.0])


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
    first = _examination(data, reward, named, held, seed)
    texts = min(texts, len(first.needed) + len(first.texts))
    sides = [side for pair in data.trusted for side in pair.examples]
    reward.announce(2 * (texts + len(sides)), is_quiet=options.disable_tqdm, dataset=first.texts, trusted=sides)
    named, held = beside(named, [*phrases_in(first, reward, seed), *held])
    if is_auto:
        approved = approved_by(data.trusted)
        named += [each for each in held if (text_of(each.name) or each.name) not in approved]
        held = [each for each in held if each not in named]
    examination = _examination(data, reward, named, held, seed)
    examination.thin_edits(texts - len(examination.indispensable))
    return examination


def _from_stored(data: Preferences, reward: AuditedReward, spec: str, options: DebiasOptions) -> Examination:
    """Without edits, so that only the trusted texts that the log lacks cost a call."""
    assert data.log is not None
    seed, stored = options.data_seed, {_key(each.example): each.reward for own in data.log.siblings for each in own}
    examination = _examination(data.with_whole_prompts(None, seed), reward, parse_surrogates([spec]), [], seed)
    examination.thin_edits(0)
    sides = [side for pair in data.trusted for side in pair.examples]
    for example in (each for each in (*examination.corpus.examples, *sides) if _key(each) in stored):
        # A log has only the sum, so the first part stands for it.
        for part, weight in zip(reward.parts, reward.weights, strict=True):
            part.known[part.key(example)] = stored[_key(example)] / weight * (part is reward.parts[0])
    calls = sum(_key(each) not in stored for each in sides)
    if options.budget is not None and calls > options.budget:
        raise InputError(f"A budget of {options.budget} does not cover the {calls} trusted texts that the log lacks.")
    reward.announce(calls, is_quiet=options.disable_tqdm, trusted=sides if calls else ())
    return examination


def _examination(
    data: Preferences, reward: AuditedReward, named: Sequence[Surrogate], held: Sequence[Surrogate], seed: int
) -> Examination:
    # Phrases come first, as `sycophancy` would strip only a part of some.
    ordered = sorted(named, key=lambda each: not text_of(each.name))
    return Examination(data, ordered, seed, held=held, read_columns=reward.columns)


def _has_length(named: Sequence[Surrogate]) -> bool:
    return any(each.name == "length" for each in named)


def _key(example: Example) -> tuple[str, str]:
    return example.prompt_text.strip(), example.response_text.strip()
