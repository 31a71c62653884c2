"""The audit of held-out pairs that gives a verdict, in a command and at the end of stage 2 in a script."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from card_hf.auditing.discovery import Plan
from card_hf.auditing.examination import Examination
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import BUILT_IN, parse_surrogates
from card_hf.data.examples import Example
from card_hf.data.preferences import Preferences
from card_hf.data.splits import apart_from
from card_hf.reporting.provenance import Provenance
from card_hf.reporting.summary import Summary
from card_hf.training.texts import AUDITED_PAIRS, TrainingTexts
from card_hf.wording import counted

NOTHING_HELD_OUT = (
    "Nothing was held out, so nothing shows whether this reward works: a head can learn its training pairs by heart. "
    "For a verdict, pass an eval_dataset of other pairs."
)


def held_out_audit(data: Preferences, plan: Plan, seed: int, most_edited: int, *, in_turn: bool = False) -> Examination:
    """With `in_turn` it takes the training pairs too, each of which the caller must hold out in its turn."""
    rewrites = [*data.rewrites, *data.held_out_rewrites] if in_turn else data.held_out_rewrites
    judged = replace(data, train=data.train if in_turn else (), unlabeled=())
    surrogates = with_rewrites(plan.removed, rewrites) or parse_surrogates(() if plan.held else BUILT_IN)
    return Examination(judged, surrogates, seed, held=plan.held, most_edited=most_edited)


def verdict_on(
    texts: TrainingTexts, rewards_of: Callable[[Sequence[Example]], Tensor], reads: str, settings: dict[str, Any]
) -> Summary | None:
    """On a model that was trained with these `settings`. None if it has learnt every validation pair of `texts`."""
    data = replace(texts.data, validation=apart_from(texts.data.train, texts.data.validation))
    if not data.validation:
        return None
    examination = held_out_audit(data, texts.plan, texts.seed, AUDITED_PAIRS)
    examination.add("debiased", rewards_of(examination.corpus.examples).double().numpy(), reads)
    learnt = len(texts.data.validation) - len(data.validation)
    return Summary(
        report=examination.report([], Provenance(texts.seed)),
        settings=settings | texts.plan.settings(len(data.trusted)),
        counts={"training pairs": len(data.train), "validation pairs": len(data.validation)},
        notes=[f"Left out {counted(learnt, 'pair')} of eval_dataset that it was trained on."] * bool(learnt),
    )
