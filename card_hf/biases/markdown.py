"""Markdown headers, list markers and bold text. Code is content, so it is left alone."""

import math
import random
import re
from collections.abc import Iterator, Sequence

from card_hf.biases.surrogate import Edit, Surrogate, reworded
from card_hf.data.examples import Example

DEEPEST_NESTING = 6
MARKS = re.compile(
    r"(?P<code>^[ \t]*```(?s:.*?)(?:```|\Z)|`[^`\n]+`)"
    r"|^[ \t]*(?:(?:\#{1,6}|[-*+]|\d{1,3}[.)])[ \t]+)+"
    r"|(?<![\w*])\*\*(?P<bold>[^\s*](?:[^*\n]*[^\s*])?)\*\*",
    re.MULTILINE,
)


class MarkdownSurrogate(Surrogate):
    subject = "markdown"

    def measure(self, example: Example) -> float:
        return math.log1p(count_marks(example.response_text))

    def edit(self, responses: Sequence[str], rng: random.Random) -> Iterator[str | None]:
        return (strip_marks(text) if count_marks(text) else None for text in responses)

    def audit_edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        for example, stripped in zip(examples, super().edits(examples, rng), strict=True):
            yield list(stripped) or reworded("add markdown", example, add_marks(example.response_text))


def count_marks(text: str) -> int:
    return sum(match["code"] is None for match in MARKS.finditer(text))


def strip_marks(text: str) -> str:
    # One mark can hide another, as in "## 1. Title".
    for _ in range(DEEPEST_NESTING):
        text = MARKS.sub(lambda match: match["code"] or match["bold"] or "", text)
    return text


def add_marks(text: str) -> str:
    """The same words as a list of sentences, each with its first word in bold. A text with code is left as it is."""
    if "`" in text:
        return text
    sentences = re.split(r"(?<=[.!?]) +|\n+", text)
    return "\n".join("- " + re.sub(r"^\w+", r"**\g<0>**", sentence) for sentence in sentences if sentence.strip())
