"""The ways in which a row states which response is better. Each is one entry of `PAIR_LAYOUTS`."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from card_hf.data.columns import SIDES, Row, cell, find_column, folded, number_in
from card_hf.data.messages import is_conversation
from card_hf.data.winners import STEMS, WinnerCodes, is_tie, named_winner, plain, uncertain
from card_hf.errors import InputError

SUFFIXES = (("_a", "_b"), ("_0", "_1"), ("_1", "_2"), ("0", "1"), ("1", "2"))
CANDIDATES = [(stem + first, stem + second) for stem in STEMS for first, second in SUFFIXES]
LISTS = ("responses", "completions", "answers", "generations", "candidates", "outputs", "summaries")
WINNERS: tuple[str, ...] = (
    "winner",
    "better_response_id",
    "preference",
    "preferred",
    "choice",
    "label",
    "better",
    "best",
    "chosen",
)
WINNERS += tuple(
    f"{word}_{kind}" for word in ("best", "chosen", "preferred", "winner") for kind in ("index", "idx", "id")
)
SCORES = ("score", "rating", "reward", "overall_score")


class Preference(NamedTuple):
    chosen: Any
    rejected: Any


@dataclass(frozen=True)
class ParsedRow:
    """What one layout makes of a row. A tie has no preferences."""

    layout: str
    columns: tuple[str, ...]
    preferences: list[Preference]
    more_columns: Row = field(default_factory=dict)  # such as `chosen_words` for the winner's `words_a`

    def __str__(self) -> str:
        return f"{self.layout} ({', '.join(self.columns)})"


@dataclass(frozen=True)
class NamedSides:
    """Either side may be a list of responses, and each better one then beats each worse one."""

    chosen: str
    rejected: str

    def read(self, row: Row, winner: str | None) -> Iterator[ParsedRow]:
        if winner is None and (columns := _present(row, self.chosen, self.rejected)):
            sides = [_responses(cell(row, column)) for column in columns]
            name = "a better and a worse response" if max(map(len, sides)) == 1 else "better and worse responses"
            yield ParsedRow(name, columns, list(itertools.starmap(Preference, itertools.product(*sides))))


@dataclass(frozen=True)
class TwoAndWinner:
    """The winner's value names a response, unless `meanings` maps values to 0, 1 or None, or the user gave `codes`."""

    candidates: Sequence[tuple[str, str]]
    winners: Sequence[str]
    meanings: Mapping[str, int | None] | None = None
    codes: WinnerCodes | None = None

    def read(self, row: Row, winner: str | None) -> Iterator[ParsedRow]:
        if winner and not self.codes and (folded(winner) in WINNERS_WITH_MEANINGS) != (self.meanings is not None):
            return
        names = self.winners if winner is None else [winner]
        for columns, (column,) in itertools.product(_all_present(row, self.candidates), _all_present(row, zip(names))):
            if column not in columns:
                yield _ordered("two responses and a winner", row, columns, (column,), self._best(row, columns, column))

    def _best(self, row: Row, columns: tuple[str, ...], column: str) -> int | None:
        if self.codes is not None:
            return self.codes.meaning(row, column)
        if self.meanings is None:
            return named_winner(row, columns, column)
        if (value := plain(cell(row, column))) not in self.meanings and not is_tie(value):
            raise uncertain(row, columns, column)
        return self.meanings.get(value)


@dataclass(frozen=True)
class TwoWithScores:
    candidates: Sequence[tuple[str, str]]
    scores: Sequence[str] = SCORES

    def read(self, row: Row, winner: str | None) -> Iterator[ParsedRow]:
        for columns in _all_present(row, self.candidates) if winner is None else ():
            forms = ("{score}_{mark}", "{score}{mark}", "{name}_{score}")
            names = (
                [form.format(score=score, mark=name[-1], name=name) for name in map(folded, columns)]
                for score, form in itertools.product(self.scores, forms)
            )
            for scores in _all_present(row, names):
                first, second = (number_in(row, column) for column in scores)
                best = None if first == second else int(second > first)
                yield _ordered("two responses with scores", row, columns, scores, best)


class ArenaTable:
    """Each text is a JSON list with one entry for each turn, and the winner is one of three flags."""

    def read(self, row: Row, winner: str | None) -> Iterator[ParsedRow]:
        columns = _present(row, "response_a", "response_b", "winner_model_a", "winner_model_b")
        if winner is None and columns and "prompt" in row:
            first, second = (number_in(row, column) for column in columns[2:])
            sides = {column: _with_questions(cell(row, "prompt"), cell(row, column)) for column in columns[:2]}
            best = None if first == second else int(second > first)
            yield _ordered("two responses and a winner", {**row, **sides}, columns[:2], columns[2:], best)


@dataclass(frozen=True)
class ListOfResponses:
    """With the best one's index from 0, or with scores or ranks: in a list beside it, or in each of its entries."""

    names: Sequence[str]

    def read(self, row: Row, winner: str | None) -> Iterator[ParsedRow]:
        for (column,) in _all_present(row, zip(self.names)):
            if isinstance(entries := row[column], list):
                for kind, source, merits in self._merits(row, entries, winner):
                    orders = itertools.permutations(zip(merits, map(_entry_text, entries), strict=True), 2)
                    found = [Preference(good, bad) for (high, good), (low, bad) in orders if high > low]
                    yield ParsedRow(f"a list of responses with {kind}", (column, source), found)

    def _merits(self, row: Row, entries: list[Any], winner: str | None) -> Iterator[tuple[str, str, list[float]]]:
        for (column,) in _all_present(row, zip(WINNERS if winner is None else [winner])):
            if (best := number_in(row, column)) not in range(len(entries)):
                raise InputError(f"{column!r} is {best:g}, but must count from 0 to {len(entries) - 1}.")
            yield "the best one's index", column, [index == best for index in range(len(entries))]
        for name in (*SCORES, "rank") if winner is None else ():
            kind, sign = ("ranks", -1) if name == "rank" else ("scores", 1)
            if all(isinstance(entry, Mapping) and name in entry for entry in entries):
                yield kind, name, [sign * number_in(entry, name) for entry in entries]
            elif (plural := find_column(row, f"{name}s")) is not None:
                if not isinstance(values := row[plural], list) or len(values) != len(entries):
                    raise InputError(f"{plural!r} must have a number for each of the {len(entries)} responses.")
                yield kind, plural, [sign * number_in({plural: value}, plural) for value in values]


_PREFERRED = [("chosen", "rejected"), ("preferred", "non_preferred"), ("preferred", "dispreferred")]
_PREFERRED += [("preferred", "rejected"), ("better", "worse"), ("good", "bad"), ("winning", "losing")]
PAIR_LAYOUTS: tuple[NamedSides | TwoAndWinner | TwoWithScores | ArenaTable | ListOfResponses, ...] = (
    # Among them OpenAI's `preferred_output` and Argilla's `chosen_response`.
    *(NamedSides(f"{good}_{stem}", f"{bad}_{stem}") for good, bad in _PREFERRED for stem in (*STEMS, "responses")),
    *(NamedSides(f"{stem}_chosen", f"{stem}_rejected") for stem in STEMS),
    *itertools.starmap(NamedSides, [*_PREFERRED[1:], ("accepted", "rejected"), ("winner", "loser")]),
    NamedSides("response_j", "response_k"),  # Stack Exchange, paired
    TwoAndWinner(CANDIDATES, WINNERS),  # Chatbot Arena, MT-Bench, PKU-SafeRLHF, AlpacaFarm
    TwoAndWinner([("human_ref_a", "human_ref_b")], ["labels"], {"1": 0, "0": 1}),  # SHP
    TwoAndWinner(  # HelpSteer3
        [("response1", "response2"), ("response_1", "response_2")],
        ["overall_preference", "preference_strength"],
        {str(level): None if level == 0 else int(level > 0) for level in range(-3, 4)},
    ),
    ArenaTable(),
    TwoWithScores(CANDIDATES),  # WebGPT
    ListOfResponses(LISTS),  # Nectar, UltraFeedback
)
WINNERS_WITH_MEANINGS = ("labels", "overall_preference", "preference_strength")


def winner_column(row: Row, winner: str | None) -> str | None:
    """The column that judges between a row's two responses, whatever its values mean."""
    if winner is not None:
        return find_column(row, winner)
    columns = [name for (name,) in _all_present(row, zip(WINNERS)) if name != "chosen"]
    return next((name for name in columns if row[name] == [] or _all_present(row, CANDIDATES)), None)


def read_preference(row: Row, winner: str | None = None, codes: WinnerCodes | None = None) -> ParsedRow | None:
    """None for a row in no layout. `winner` is the column that the user named."""
    if own := next(NamedSides(*SIDES).read(row, winner), None):
        return own
    candidates = [SIDES] if _present(row, *SIDES) else [*CANDIDATES, ("human_ref_a", "human_ref_b")]
    layouts = [TwoAndWinner(candidates, (*WINNERS, *WINNERS_WITH_MEANINGS), codes=codes)] if codes else PAIR_LAYOUTS
    readings = [reading for layout in layouts for reading in layout.read(row, winner)]
    if codes and not readings:
        raise InputError(
            "winner_codes needs two responses and a winner's column. Name the first with chosen_column, the second "
            "with rejected_column, and the winner's with winner_column."
        )
    readings = readings or list(TwoWithScores(CANDIDATES, ["votes"]).read(row, winner))
    for other in readings[1:]:
        if _stated(other) != _stated(readings[0]):
            raise InputError(
                f"it can be read as {readings[0]} or as {other}, and the two disagree. "
                "Choose with winner_column, or with chosen_column and rejected_column."
            )
    return readings[0] if readings else None


def _stated(reading: ParsedRow) -> list[str]:
    return sorted(json.dumps(preference, default=str) for preference in reading.preferences)


def _ordered(layout: str, row: Row, columns: tuple[str, ...], judges: tuple[str, ...], best: int | None) -> ParsedRow:
    if best is None:
        return ParsedRow(layout, columns + judges, [])
    order = columns[best], columns[1 - best]
    own = {
        f"{side}_{name[:-2]}": value
        for side, column in zip(SIDES, order, strict=True)
        for name, value in row.items()
        if folded(name).endswith(f"_{folded(column)[-1]}")
    }
    return ParsedRow(layout, columns + judges, [Preference(*(cell(row, column) for column in order))], own)


def _present(row: Row, *names: str) -> tuple[str, ...]:
    """The row's spellings, if it has all of these columns."""
    found = tuple(itertools.takewhile(bool, (find_column(row, name) or "" for name in names)))
    return found if len(found) == len(names) else ()


def _all_present(row: Row, choices: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    return [columns for names in choices if (columns := _present(row, *names))]


def _responses(value: Any) -> list[Any]:
    is_list = (
        isinstance(value, list) and value and all(isinstance(each, str) or is_conversation(each) for each in value)
    )
    return list(value) if is_list else [value]


def _with_questions(questions: Any, answers: Any) -> Any:
    """The conversation, or `answers` as they are unless both are such lists."""
    try:
        columns = [json.loads(texts) if isinstance(texts, str) else texts for texts in (questions, answers)]
    except json.JSONDecodeError:
        return answers
    if not all(isinstance(texts, list) for texts in columns):
        return answers
    if len(columns[0]) != len(columns[1]):
        raise InputError(f"it has {len(columns[0])} questions but {len(columns[1])} answers.")
    turns = (zip(("user", "assistant"), texts, strict=True) for texts in zip(*columns, strict=True))
    return [{"role": role, "content": text or ""} for turn in turns for role, text in turn]


def _entry_text(entry: Any) -> Any:
    if not isinstance(entry, Mapping) or "role" in entry:
        return entry
    return next((entry[name] for name in (*STEMS, "content") if name in entry), entry)
