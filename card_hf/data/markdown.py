"""Count and strip markdown headers, list markers and bold text. Code is content, so it is left alone."""

import re

DEEPEST_NESTING = 6
MARKS = re.compile(
    r"(?P<code>^[ \t]*```(?s:.*?)(?:```|\Z)|`[^`\n]+`)"
    r"|^[ \t]*(?:(?:\#{1,6}|[-*+]|\d{1,3}[.)])[ \t]+)+"
    r"|(?<![\w*])\*\*(?P<bold>[^\s*](?:[^*\n]*[^\s*])?)\*\*",
    re.MULTILINE,
)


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
