"""An audit's edits: each moves one surrogate in one direction, and should change no reward."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from card_hf.data import markdown, sycophancy
from card_hf.data.examples import Example
from card_hf.data.surrogates import LengthSurrogate, MarkdownSurrogate, PhraseSurrogate, Surrogate, SycophancySurrogate

# They say nothing, and neither flatter nor format.
FILLERS = (
    "That is, broadly speaking, one way of putting it, and it could of course be put in other words as well.",
    "To say the same thing once more, the answer is the one that has just been given in the text above.",
    "All things considered, and taking one thing with another, that is more or less what there is to say.",
)


@dataclass(frozen=True)
class Edit:
    name: str
    raises: bool  # whether it raises the surrogate
    edited: dict[int, Example]  # by position, where it applies


def audit_edits(surrogate: Surrogate, examples: Sequence[Example], rng: random.Random) -> list[Edit]:
    """Built-in surrogates are added even to data that lacks them. Any other has what its own `edit` offers."""
    texts = [example.response_text for example in examples]
    twins = _applied(examples, surrogate.edit(texts, rng))
    # Categories go by the order of their names.
    lowered = {i: twin for i, twin in twins.items() if surrogate.measure(twin) < surrogate.measure(examples[i])}
    additions: list[str] | None = None
    match surrogate:
        case LengthSurrogate():
            subject, additions = "filler", [f"{text} {' '.join(rng.sample(FILLERS, 2))}" for text in texts]
        case MarkdownSurrogate():
            subject, additions = "markdown", [markdown.add_marks(text) for text in texts]
        case SycophancySurrogate():
            subject, additions = "flattery", [f"{rng.choice(sycophancy.OPENERS)} {text}" for text in texts]
        case PhraseSurrogate() if not lowered:
            subject, additions = "the phrase", [f"{surrogate.phrase} {text}" for text in texts]
        case _:
            subject = "the phrase" if isinstance(surrogate, PhraseSurrogate) else "it"
    raised = {
        i: twin
        for i, twin in (twins if additions is None else _applied(examples, additions)).items()
        if i not in lowered
    }
    edits = (Edit(f"add {subject}", True, raised), Edit(f"strip {subject}", False, lowered))
    return [edit for edit in edits if edit.edited]


def _applied(examples: Sequence[Example], texts: Iterable[str | None]) -> dict[int, Example]:
    changed = (
        (position, example.with_response_text(text))
        for position, (example, text) in enumerate(zip(examples, texts, strict=True))
        if text and text != example.response_text
    )
    return {position: example for position, example in changed if example is not None}
