"""Sentences, tables and the first screen that a command prints."""

import textwrap
from collections.abc import Collection, Sequence

WIDTH = 120
# Of the screen's 25 lines, the rest is for what a command adds on stderr, such as a gate's result.
LINES = 22
MOST_ROWS, LONGEST_NAME, PARAGRAPH_LINES = 8, 28, 3


def listed(items: Sequence[str], most: int | None = None) -> str:
    """As in "a, b and c", or with `most` 2, "a, b and 1 more"."""
    if most is not None and len(items) > most:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """A line break or a terminal's escape code in a user's text is spelt out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shortened(text: str, width: int = LONGEST_NAME) -> str:
    text = printable(text)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def short_names(paths: Collection[str]) -> dict[str, str]:
    """For each model's id, folder or function, as few of its last parts as tell it from the others."""
    for count in range(1, 4):
        names = {path: shortened("/".join(path.rstrip("/").split("/")[-count:]), 2 * LONGEST_NAME) for path in paths}
        if len(set(names.values())) == len(paths):
            return names
    return {path: f"{name} ({number})" for number, (path, name) in enumerate(names.items(), start=1)}


def wrapped(text: str) -> list[str]:
    return textwrap.wrap(printable(text), WIDTH, max_lines=PARAGRAPH_LINES, placeholder=" ...", break_on_hyphens=False)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(shortened("  ".join(map(str.ljust, row, widths)).rstrip(), WIDTH) for row in rows)


def first_screen(
    headline: str,
    table: Sequence[Sequence[str]],
    sentences: Sequence[str],
    notes: Sequence[str],
    step: Sequence[str],
    rest: str = "in the report",
) -> str:
    """The headline, a table under its header, `sentences`, as many `notes` as fit, and the lines of the next step."""
    rows = format_table(table[: MOST_ROWS + 1]).splitlines() if len(table) > 1 else []
    if (hidden := len(table) - 1 - MOST_ROWS) > 0:
        rows[-1] = f"and {hidden + 1} more, in the report"
    opening, closing = [*wrapped(headline), "", *rows, *[""] * bool(rows)], ["", *step] if step else []
    paragraphs = [*sentences, *sorted(notes, key=lambda note: not note.startswith("Warning"))]
    body = [line for paragraph in paragraphs for line in wrapped(paragraph)]
    if len(body) > (room := LINES - len(opening) - len(closing)):
        body[room - 1 :] = [f"There is more {rest}."]
    return "\n".join([*opening, *body, *closing]).rstrip()
