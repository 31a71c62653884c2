"""One part of a report. The screen prints its table and sentences, and the page adds a plot, examples and charts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from card_hf.evaluation.findings import Case, Quote
from card_hf.evaluation.intervals import Estimate
from card_hf.reporting.drawing import Axis, Span, edit_marked, phrases_marked


class Row(NamedTuple):
    cells: Sequence[str]  # the name first, and the verdict last
    points: Sequence[Estimate | None] = ()  # a baseline's first
    is_flagged: bool = False


class Example(NamedTuple):
    title: str
    words: str
    prompt: list[Span]
    sides: list[tuple[str, list[Span]]]  # each a caption and a response

    @classmethod
    def of_edit(cls, title: str, words: str, case: Case) -> "Example":
        caption = f"The edit takes the reward from {case.first_reward:.3g} to {case.second_reward:.3g}{_in(case.row)}"
        prompt = edit_marked(case.prompt, case.prompt if case.second_prompt is None else case.second_prompt)
        return cls(title, words, prompt, [(caption, edit_marked(case.first, case.second))])

    @classmethod
    def of_pair(cls, title: str, words: str, case: Case, captions: Sequence[str], marks: Sequence[str]) -> "Example":
        sides = {captions[0] + _in(case.row): case.first, captions[1]: case.second}
        marked = [(caption, phrases_marked(text, marks)) for caption, text in sides.items()]
        return cls(title, words, phrases_marked(case.prompt), marked)

    @classmethod
    def of_quote(cls, title: str, words: str, quote: Quote, place: str = "row") -> "Example":
        marks = [title[1:-1]] * title.startswith('"')
        side = f"Reward {quote.reward:.4g}{_in(quote.row, place)}", phrases_marked(quote.response, marks)
        return cls(title, words, phrases_marked(quote.prompt), [side])


class Chart(NamedTuple):
    title: str
    words: str
    lines: Sequence[list[float]]  # a baseline's first
    is_share: bool
    places: Sequence[float]  # they are drawn at even distances
    across: str


@dataclass(frozen=True)
class Section:
    title: str
    sentences: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Row] = ()
    measure: str = ""  # what the rows' points are. Without it there is no plot.
    is_share: bool = False
    legend: Sequence[str] = ()  # a baseline's name first
    examples: Sequence[Example] = ()
    charts: Sequence[Chart] = ()

    @property
    def axis(self) -> Axis:
        ends = [end for row in self.rows for each in row.points if each for end in (each.low, each.value, each.high)]
        return Axis.spanning([0.5 * self.is_share, 0.5 * self.is_share + 0.2, *ends], is_share=self.is_share)


def _in(row: int, place: str = "row") -> str:
    return f" ({place} {row})" * bool(row)
