"""Find a text's headers, list markers and bold spans.

CommonMark decides what could be a mark. It also takes a minus sign, a comment or a power for one, so a mark counts
only in prose.
"""

import itertools
import re
from collections.abc import Iterator

from markdown_it import MarkdownIt

from card_hf.biases.content import CODE_LINE, is_prose, without_quoted

PARSER = MarkdownIt("commonmark")
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
OPENING = re.compile(r"[ \t]*(?:(?:#{1,6}|[-*+]|\d{1,3}[.)])[ \t]+)+")
# Between letters, digits or brackets, two stars are a power.
BOLD = re.compile(r"(?<![A-Za-z0-9_*)\]])\*\*[^\s*](?:[^*\n]*[^\s*])?\*\*(?![A-Za-z0-9(])")
YAML_LIST = re.compile(r"^\w+:[ \t]*\r?\n[ \t]+- ", re.MULTILINE)

Mark = list[tuple[int, int]]  # the spans of its characters


def find_marks(text: str) -> list[Mark]:
    plain = without_quoted(text)
    lines = LINE.findall(plain)
    if "**" not in plain and not any(map(OPENING.match, lines)):
        return []
    starts = [0, *itertools.accumulate(map(len, lines))]
    opened, bold = set[int](), set[int]()
    for token in PARSER.parse(plain):
        if token.map and token.type in ("list_item_open", "heading_open"):
            opened.add(token.map[0])
        elif token.map and any(child.type == "strong_open" for child in token.children or ()):
            bold.update(range(*token.map))
    marks = [[(starts[row], starts[row] + end)] for row, end in _openings(lines, opened)]
    for row in sorted(bold):
        spans = () if CODE_LINE.match(lines[row]) else BOLD.finditer(plain, starts[row], starts[row + 1])
        marks += [[(span.start(), span.start() + 2), (span.end() - 2, span.end())] for span in spans]
    return marks


def _openings(lines: list[str], rows: set[int]) -> Iterator[tuple[int, int]]:
    """Of the `rows` that open a header or a list item, those in prose, each with the length of its marker."""
    found = {row: match for row in rows if (match := OPENING.match(lines[row]))}
    items = [row for row, match in found.items() if "#" not in match[0]]
    has_code = any(map(CODE_LINE.match, lines))
    for _, paragraph in itertools.groupby(range(len(lines)), lambda row: bool(lines[row].strip())):
        own = list(paragraph)
        if _is_code([lines[row] for row in own]):
            continue
        for row in filter(found.__contains__, own):
            marker, rest = found[row][0], lines[row][found[row].end() :]
            is_comment = marker.strip() == "#" and (has_code or marker[0].isspace())
            # In a list of one item the marker may be a number or its sign, as in "12. That is the sum."
            is_number = items == [row] and any(map(str.isdigit, marker + rest[:1]))
            if is_prose(rest.replace("*", "")) and not (is_comment or is_number):
                yield row, len(marker)


def _is_code(paragraph: list[str]) -> bool:
    is_diff = {"-", "+"} <= {line[:1] for line in paragraph}
    return is_diff or any(map(CODE_LINE.match, paragraph)) or bool(YAML_LIST.search("".join(paragraph)))
