"""What the page's template cannot work out itself: a plot's axis, and the marks that show an edit."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os.path import commonprefix

from card_hf.wording import printable

MOST_STEPS = 5
# In characters: what stays of unchanged text beside an edit, and of any other text.
CONTEXT, LONGEST_TEXT = 110, 500
# Matching words takes time with the square of their number, so a longer change is marked as a whole.
MOST_MATCHED = 2000

Span = tuple[str, str]  # "ins", "del", "mark" or nothing, and a text


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    is_share: bool = False

    @classmethod
    def spanning(cls, values: Iterable[float | None], *, is_share: bool = False) -> "Axis":
        """With round ticks, from below the lowest value to above the highest."""
        known = [value for value in values if value is not None]
        low, high = min(known), max(known)
        least = max(high - low, 0.05 * is_share, 1e-3 * abs(high)) / MOST_STEPS or 0.2
        power = 10 ** math.floor(math.log10(least))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= least * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([each * step for each in range(first, max(last, first + 1) + 1)], is_share)

    def at(self, value: float) -> float:
        """In per cent of the axis."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)

    def label(self, tick: float) -> str:
        return f"{tick:.0%}" if self.is_share else f"{tick:,.6g}".replace("-", "\N{MINUS SIGN}")


def edit_marked(original: str, edited: str) -> list[Span]:
    """One text, with what the edit took away and what it added."""
    old, new = (re.findall(r"\w+|\W", text) for text in (original, edited))
    start = len(commonprefix([old, new]))  # noqa: RUF071
    end = len(commonprefix([old[start:][::-1], new[start:][::-1]]))  # noqa: RUF071
    gone, added = old[start : len(old) - end], new[start : len(new) - end]
    steps = [("replace", 0, len(gone), 0, len(added))]
    if max(len(gone), len(added)) <= MOST_MATCHED:
        steps = [*difflib.SequenceMatcher(None, gone, added, autojunk=False).get_opcodes()]
    spans = [("", old[:start])]
    for step, old_from, old_to, new_from, new_to in steps:
        before, after = gone[old_from:old_to], added[new_from:new_to]
        spans += [("", before)] if step == "equal" else [("del", before), ("ins", after)]
    spans.append(("", old[len(old) - end :]))
    return list(_shortened((kind, "".join(words)) for kind, words in spans))


def phrases_marked(text: str, phrases: Iterable[str] = ()) -> list[Span]:
    pattern = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    parts = re.split(f"({pattern})", text) if pattern else [text]
    return list(_shortened(("mark" * (index % 2), part) for index, part in enumerate(parts)))


def _shortened(spans: Iterable[Span]) -> Iterator[Span]:
    """Long stretches lose their middle. In a mark, what a reader could not see is spelt out."""
    kept, shown = [(kind, text) for kind, text in spans if text], 0
    for kind, text in kept:
        if shown > 2 * LONGEST_TEXT:
            yield "", " […]"
            return
        half = CONTEXT if len(kept) > 1 else LONGEST_TEXT // 2
        short = text if len(text) <= 2 * half + 20 else f"{text[:half]} […] {text[-half:]}"
        if kind:
            short = "\n".join(map(printable, short.split("\n"))) if short.strip() else printable(short)
        shown += len(short)
        yield kind, short
