"""How stage 2 ends in a script: with the screen that `train` would print, if any pairs were held out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from card_hf.auditing.examination import Examination
from card_hf.biases.specs import BUILT_IN, parse_surrogates
from card_hf.data.examples import Example
from card_hf.reporting.provenance import Provenance
from card_hf.reporting.summary import Summary
from card_hf.training.texts import AUDITED_PAIRS, TrainingTexts

NOTHING_HELD_OUT = (
    "Nothing was held out, so nothing shows whether this reward works: a head can learn its training pairs by heart. "
    "Pass eval_dataset for a verdict."
)


def verdict_on(
    texts: TrainingTexts, rewards_of: Callable[[Sequence[Example]], Tensor], reads: str, settings: dict[str, Any]
) -> Summary:
    """An audit of the validation pairs of `texts`, by a model that was trained with these `settings`."""
    data, plan = texts.data, texts.plan
    held_out, surrogates = replace(data, train=(), unlabeled=()), plan.removed or parse_surrogates(BUILT_IN)
    examination = Examination(held_out, surrogates, texts.seed, held=plan.held, most_edited=AUDITED_PAIRS)
    examination.add("debiased", rewards_of(examination.corpus.examples).double().numpy(), reads)
    return Summary(
        report=examination.report([], Provenance(texts.seed)),
        settings=settings | plan.settings(len(data.trusted)),
        counts={"training pairs": len(data.train), "validation pairs": len(data.validation)},
    )
