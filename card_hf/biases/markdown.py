"""Markdown headers, list markers and bold text. Code, data and formulas are content, so they are left alone."""

import itertools
import math
import random
import re
from collections.abc import Iterator, Sequence

from card_hf.biases.content import CODE_LINE, QUOTED, VERBATIM, is_prose, sentences, without_quoted
from card_hf.biases.surrogate import Edit, Surrogate, reworded
from card_hf.data.characters import visible_text
from card_hf.data.examples import Example

DEEPEST_NESTING = 6
OPENING = re.compile(r"[ \t]*(?:(?:#{1,6}|[-*+]|\d{1,3}[.)])[ \t]+)+")
# Between letters, digits or brackets, two stars are a power.
BOLD = re.compile(r"\*\*(?<![A-Za-z0-9_*)\]]\*\*)[^\s*](?:[^*\n]*[^\s*])?\*\*(?![A-Za-z0-9(])")
YAML_LIST = re.compile(r"^\w+:[ \t]*\r?\n[ \t]+- ", re.MULTILINE)

Mark = list[tuple[int, int]]  # the spans of its characters


class MarkdownSurrogate(Surrogate):
    subject = "markdown"

    def measure(self, example: Example) -> float:
        text = example.response_text
        return math.log1p(max(count_marks(text), count_marks(visible_text(text))))

    def edit(self, responses: Sequence[str], rng: random.Random) -> Iterator[str | None]:
        return (strip_marks(text) if count_marks(text) else None for text in responses)

    def edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[Sequence[Edit]]:
        for example, stripped in zip(examples, super().edits(examples, rng), strict=True):
            style, text = add_varied_marks(example.answer_text)
            # A model can pay for one style and penalise another, so each has its own name.
            yield stripped or reworded(f"add markdown: {style}", example, text)

    def audit_edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[Sequence[Edit]]:
        for example, stripped in zip(examples, super().edits(examples, rng), strict=True):
            yield stripped or reworded("add markdown", example, add_marks(example.answer_text))


def count_marks(text: str) -> int:
    return len(find_marks(text))


def strip_marks(text: str) -> str:
    # Removing one mark can reveal another, as in "**1. Title**".
    for _ in range(DEEPEST_NESTING):
        if not (marks := find_marks(text)):
            break
        for start, end in sorted((span for mark in marks for span in mark), reverse=True):
            text = text[:start] + text[end:]
    return text


def takes_marks(text: str) -> bool:
    """Whether all of it is prose. A list marker before a number would read as its sign."""
    if VERBATIM.search(text) or QUOTED.search(text) or not all(map(is_prose, filter(str.strip, text.splitlines()))):
        return False
    return not any(re.match(r"\s*[-+*#\d]", sentence) for sentence in sentences(text))


def add_marks(text: str) -> str:
    """The same words as a list of sentences, each with its first word in bold."""
    if not takes_marks(text):
        return text
    return "\n".join("- " + re.sub(r"^\w+", r"**\g<0>**", sentence) for sentence in sentences(text))


def add_varied_marks(text: str) -> tuple[str, str]:
    """A style's name, and the same words with a header, a list or bold spans, but never in the audit's form.

    The text itself seeds the choice, so that a later run finds the twin in the feature cache.
    """
    if not takes_marks(text):
        return "none", text
    rng, lines = random.Random(text), sentences(text)
    bullet = rng.choice(("", "{}. ", "* ", "{}) ") if len(lines) > 1 else ("", "* "))
    if is_bold := not bullet or rng.random() < 0.5:
        lines = [_with_bold_span(line, rng) for line in lines]
    header = rng.choice(("", "## ", "### ")) if len(lines) > 2 else ""
    opening = [f"{header}{lines[0]}\n"] if len(lines) > 2 else []
    items = [bullet.format(number) + line for number, line in enumerate(lines[len(opening) :], start=1)]
    style = ", ".join(
        filter(None, (header and "header", bullet and f"list {bullet.format(1).strip()}", is_bold * "bold"))
    )
    return style, "\n".join([*opening, ("\n" if bullet else " ").join(items)])


def _with_bold_span(sentence: str, rng: random.Random) -> str:
    offers = re.finditer(r"(?<!\S)\w+(?: \w+){0,2}(?=[\s.,:;!?]|$)", sentence)
    # A checker may be looking for the number.
    spans = [span for span in offers if not re.search(r"\d", span[0])]
    if not spans:
        return sentence
    span = rng.choice(spans)
    return f"{sentence[: span.start()]}**{span[0]}**{sentence[span.end() :]}"


def find_marks(text: str) -> list[Mark]:
    """A minus sign, a comment or a power can look like a mark, so one counts only in prose."""
    plain = without_quoted(text)
    lines = plain.splitlines(keepends=True)
    rows = list(_outside_indented_code(lines))
    found = {row: match[0] for row in rows if (match := OPENING.match(lines[row]))}
    if "**" not in plain and not found:
        return []
    starts = [0, *itertools.accumulate(map(len, lines))]
    code = {row for row, line in enumerate(lines) if line.strip() and CODE_LINE.match(line)}
    marks = [[(starts[row], starts[row] + len(found[row]))] for row in _opened_in_prose(lines, found, code)]
    for row in (row for row in rows if "**" in lines[row] and row not in code):
        spans = BOLD.finditer(plain, starts[row], starts[row + 1])
        marks += [[(span.start(), span.start() + 2), (span.end() - 2, span.end())] for span in spans]
    return marks


def _outside_indented_code(lines: list[str]) -> Iterator[int]:
    """Four spaces make code, except under a list item. A full parser would take milliseconds of each reward's call."""
    in_list = False
    for row, line in enumerate(lines):
        if not line.startswith(("    ", "\t")):
            in_list = (bool(OPENING.match(line)) and line[0] != "#") or (in_list and line[:1].isspace())
            yield row
        elif in_list:
            yield row


def _opened_in_prose(lines: list[str], markers: dict[int, str], code: set[int]) -> Iterator[int]:
    """Of the rows that `markers` open, those that are a header or a list item. `code` has the rows of code."""
    items = [row for row, marker in markers.items() if "#" not in marker]
    for _, paragraph in itertools.groupby(range(len(lines)), lambda row: bool(lines[row].strip())):
        own = list(paragraph)
        if markers.keys().isdisjoint(own) or code.intersection(own) or _is_data([lines[row] for row in own]):
            continue
        for row in filter(markers.__contains__, own):
            marker, rest = markers[row], lines[row].removeprefix(markers[row])
            is_comment = marker.strip() == "#" and (code or marker[0].isspace())
            # In a list of one item the marker may be a number or its sign, as in "12. That is the sum."
            is_number = items == [row] and any(map(str.isdigit, marker + rest[:1]))
            if is_prose(rest.replace("*", "")) and not (is_comment or is_number):
                yield row


def _is_data(paragraph: list[str]) -> bool:
    is_diff = {"-", "+"} <= {line[:1] for line in paragraph}
    return is_diff or bool(YAML_LIST.search("".join(paragraph)))
