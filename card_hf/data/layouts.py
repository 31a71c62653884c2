"""The ways in which a row says which of its responses is better. Each comes down to a merit for every response."""

import bisect
import functools
import itertools
import json
import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from card_hf.data.columns import SIDES, Row, as_number, cell, find_column, find_columns, folded, number_in
from card_hf.data.messages import as_turns, is_conversation, is_parts
from card_hf.errors import InputError

STEMS = ("response", "answer", "output", "completion", "conversation", "messages", "summary", "text", "generation")
STEMS_OF_STEPS = ("solution", "steps")
_WORDS = [("preferred", "non_preferred"), ("preferred", "dispreferred"), ("preferred", "rejected"), ("better", "worse")]
_WORDS += [("good", "bad"), ("winning", "losing"), ("chosen", "reject"), ("accepted", "rejected"), ("winner", "loser")]
_NOUNS = (*STEMS, *STEMS_OF_STEPS, "responses")
BETTER_AND_WORSE = (
    *((f"{good}_{noun}", f"{bad}_{noun}") for good, bad in (SIDES, *_WORDS) for noun in _NOUNS),
    *((f"{noun}_chosen", f"{noun}_rejected") for noun in _NOUNS),
    *_WORDS,
    ("response_j", "response_k"),  # Stack Exchange, paired
    ("bon_best", "loser_list"),  # RMB
)
# The first of two responses, such as response_a, output1 or eval_solution_A.
FIRST_OF_TWO = re.compile(rf"(?P<prefix>.+_)?(?:{'|'.join(STEMS + STEMS_OF_STEPS)}|human_ref)(?:_a|_?[01])")
LISTS = ("responses", "completions", "answers", "generations", "candidates", "outputs", "summaries")
SCORES = ("score", "rating", "reward", "overall_score")
_BEST = ("best", "chosen", "preferred", "winner")
WINNERS = (
    *("winner", "better_response_id", "preference", "preferred", "choice", "label", "better", "best", "chosen"),
    *(f"{word}_{kind}" for word in _BEST for kind in ("index", "idx", "id", "position")),
)
# Columns with a code of their own, each with the responses that it judges. 0 is the first, and None a tie.
_LEVELS = {str(level): None if level == 0 else int(level > 0) for level in range(-3, 4)}
OWN_CODES: dict[str, tuple[str, Mapping[str, int | None]]] = {
    "labels": ("human_ref_a", {"1": 0, "0": 1}),  # SHP
    "overall_preference": ("response_?1", _LEVELS),  # HelpSteer3
    "preference_strength": ("response_?1", _LEVELS),
}
TIES = re.compile(r"(tie|draw|both|equal|neither|same)(?![^\W_])")
# A response is compared with at most this many others, so that pairs do not grow with the square.
MOST_RIVALS = 31


@dataclass(frozen=True)
class Reading:
    """What one layout makes of a row."""

    layout: str
    columns: tuple[str, ...]
    responses: Sequence[Any]
    merits: Sequence[float]
    marks: Sequence[str] = ()  # of two responses, the letters or digits that end their columns' names

    def __str__(self) -> str:
        return f"{self.layout or 'a better and a worse response'} ({', '.join(self.columns)})"


def ranked_pairs(merits: Sequence[float]) -> list[tuple[int, int]]:
    """The positions of a better and a worse response. Among many, each gets a random sample of its rivals."""
    order = sorted(range(len(merits)), key=merits.__getitem__)
    rising, rng, pairs = sorted(merits), random.Random(0), set()
    for position, merit in enumerate(merits):
        start, end = bisect.bisect_left(rising, merit), bisect.bisect_right(rising, merit)
        rivals = range(len(merits) - (end - start))
        for rival in rivals if len(rivals) <= MOST_RIVALS else rng.sample(rivals, MOST_RIVALS):
            pairs.add((position, order[rival]) if rival < start else (order[rival + end - start], position))
    return sorted(pairs)


def read_preference(row: Row, winner: str | None = None, codes: Sequence[str] = ()) -> Reading | None:
    """None for a row in no layout. `winner` and `codes` are the user's `winner_column` and `winner_codes`."""
    if winner is None and all(side in row for side in SIDES):
        return _better_and_worse(row, SIDES)
    readings = list(_two_and_winner(row, winner, codes))
    if codes and not readings:
        raise InputError(
            "winner_codes needs two responses and a winner's column. Name the first with chosen_column, the second "
            "with rejected_column, and the winner's with winner_column."
        )
    if winner is None and not codes:
        readings += [_better_and_worse(row, columns) for columns in _pairs_of_columns(tuple(row))[0]]
        readings += [*_arena_table(row), *_two_with_scores(row, SCORES)]
    readings += [] if codes else _lists(row, winner)
    readings = readings or ([] if winner else list(_two_with_scores(row, ["votes"])))
    for other in readings[1:]:
        if _stated(other) != _stated(readings[0]):
            raise InputError(
                f"it can be read as {readings[0]} or as {other}, and the two disagree. "
                "Choose with winner_column, or with chosen_column and rejected_column."
            )
    return readings[0] if readings else None


def winner_column(row: Row, winner: str | None) -> str | None:
    """The column that judges between a row's two responses, whatever its values mean."""
    if winner is not None:
        return find_column(row, winner)
    columns = [] if "chosen" in row else find_columns(row, *WINNERS)
    return next((name for name in columns if row[name] == [] or _pairs_of_columns(tuple(row))[1]), None)


def parse_codes(given: str | Sequence[Any]) -> list[str]:
    codes = [_plain(code) for code in (given.split(",") if isinstance(given, str) else given)]
    if len(codes) not in (2, 3) or len(set(codes)) < len(codes) or not all(codes):
        raise InputError(f"winner_codes takes two or three different values, FIRST,SECOND[,TIE], not {given!r}.")
    return codes


@functools.lru_cache(maxsize=64)
def _pairs_of_columns(names: tuple[str, ...]) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Those that are named for the better and the worse response, and those for the first and the second."""
    row = dict.fromkeys(names)
    firsts = sorted(filter(None, map(FIRST_OF_TWO.fullmatch, map(folded, names))), key=lambda first: first[0])
    plain, prefixed = (
        _present(row, ((m[0], m[0][:-1] + chr(ord(m[0][-1]) + 1)) for m in firsts if bool(m["prefix"]) is has_prefix))
        for has_prefix in (False, True)
    )
    return _present(row, BETTER_AND_WORSE), plain or prefixed


def _present(row: Row, choices: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """The row's spellings of each choice whose columns it all has."""
    return [tuple(found) for names in choices if len(found := find_columns(row, *names)) == len(names)]


def _better_and_worse(row: Row, columns: tuple[str, ...]) -> Reading:
    """Either side may be a list of responses, and each better one then beats each worse one."""

    def responses(column: str) -> list[Any]:
        value = cell(row, column)
        is_list = isinstance(value, list) and not is_conversation(value) and not is_parts(value)
        return value if is_list and "step" not in folded(column) else [value]

    better, worse = map(responses, columns)
    layout = "" if len(better) == len(worse) == 1 else "better and worse responses"
    return Reading(layout, columns, better + worse, [1] * len(better) + [0] * len(worse))


def _two(layout: str, row: Row, columns: tuple[str, ...], judges: Sequence[str], merits: Sequence[float]) -> Reading:
    return Reading(layout, (*columns, *judges), [row[name] for name in columns], merits, [c[-1] for c in columns])


def _two_and_winner(row: Row, winner: str | None, codes: Sequence[str]) -> Iterator[Reading]:
    """As in Chatbot Arena, MT-Bench, PKU-SafeRLHF, AlpacaFarm and RewardMATH."""
    sides, numbered = _present(row, [SIDES]), _pairs_of_columns(tuple(row))[1]
    judges = find_columns(row, *([winner] if winner else [*WINNERS, *OWN_CODES]))
    for columns, judge in itertools.product((sides or numbered) if codes else (numbered or sides), judges):
        judged, meanings = OWN_CODES.get(folded(judge), ("", None))
        if not codes and meanings and not re.fullmatch(judged, folded(columns[0])):
            continue
        if TIES.match(value := _plain(cell(row, judge))) and value not in codes:
            best = None
        else:
            known = _coded(value, codes) if codes else meanings or _named(row, columns, judge, value)
            if value not in known:
                fault = "is not among the winner_codes" if codes else f"could mean {columns[0]!r} or {columns[1]!r}"
                raise InputError(
                    f"{judge!r} is {row[judge]!r:.40}, which {fault}. Give the values for the first, the second and a "
                    "tie, as in --winner_codes 0,1,2, or name another winner_column."
                )
            best = known[value]
        yield _two("two responses and a winner", row, columns, [judge], [best == 0, best == 1])


def _coded(value: str, codes: Sequence[str]) -> Mapping[str, int | None]:
    """What the codes mean. A `value` between two numeric ones is a soft preference, which goes to the nearer one."""
    known = dict(zip(codes, (0, 1, None), strict=False))
    first, second, number = map(as_number, (*codes[:2], value))
    if not min(first, second) <= number <= max(first, second):
        return known
    is_tie = math.isclose(2 * number, first + second)
    return {value: None if is_tie else int(abs(number - second) < abs(number - first))} | known


def _named(row: Row, columns: Sequence[str], judge: str, value: str) -> Mapping[str, int | None]:
    """The meaning of a `value` that says by itself which of the two `columns` it means."""
    marks = [folded(name)[-1] for name in columns]
    if marks == ["1", "2"] and 1 <= as_number(value) <= 2:
        # By custom these count from 0, so a 1 could be either response.
        return {} if re.fullmatch(r"label|.*_(index|idx)", folded(judge)) else _coded(value, marks)
    if (order := re.fullmatch(r"(\w) ?(>+|<+|=) ?(\w)", value)) and {order[1], order[3]} == set(marks):
        return {value: None if order[2] == "=" else marks.index(order[1 if ">" in order[2] else 3])}
    for index, (mark, place) in enumerate(zip(marks, ("first|left", "second|right"), strict=True)):
        own_model, other_model = (row.get(f"model_{marks[side]}") for side in (index, 1 - index))
        spelling = rf"((model|assistant|{'|'.join(STEMS)})_?)?{re.escape(mark)}|{place}"
        if re.fullmatch(spelling, folded(value)) or row[judge] == own_model != other_model:
            return {value: index}
    return {}


def _two_with_scores(row: Row, scores: Sequence[str]) -> Iterator[Reading]:
    """As in WebGPT."""
    forms = ("{score}_{mark}", "{score}{mark}", "{name}_{score}")
    for columns, score, form in itertools.product(_pairs_of_columns(tuple(row))[1], scores, forms):
        for judges in _present(row, [[form.format(score=score, mark=name[-1], name=name) for name in columns]]):
            yield _two("two responses with scores", row, columns, judges, [number_in(row, name) for name in judges])


def _arena_table(row: Row) -> Iterator[Reading]:
    """Each text is a JSON list with one entry for each turn, and the winner is one of three flags."""
    for columns in _present(row, [("prompt", "response_a", "response_b", "winner_model_a", "winner_model_b")]):
        sides = {name: _with_questions(cell(row, "prompt"), cell(row, name)) for name in columns[1:3]}
        merits = [number_in(row, name) for name in columns[3:]]
        yield _two("two responses and a winner", sides, columns[1:3], columns[3:], merits)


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
    return as_turns(zip(*columns, strict=True))


def _lists(row: Row, winner: str | None) -> Iterator[Reading]:
    """With the best one's index from 0, or with scores or ranks: in a list beside it, or in each of its entries."""
    for column in find_columns(row, *LISTS):
        if not isinstance(entries := row[column], list):
            continue
        for judge in find_columns(row, *([winner] if winner else WINNERS)):
            if (best := number_in(row, judge)) not in range(len(entries)):
                raise InputError(f"{judge!r} is {best:g}, but must count from 0 to {len(entries) - 1}.")
            merits: list[float] = [index == best for index in range(len(entries))]
            yield Reading("a list of responses with the best one's index", (column, judge), entries, merits)
        for name in () if winner else (*SCORES, "rank"):
            if all(isinstance(entry, Mapping) and name in entry for entry in entries):
                judge, values = name, [entry[name] for entry in entries]
            elif not (judge := find_column(row, f"{name}s") or ""):
                continue
            elif not isinstance(values := row[judge], list) or len(values) != len(entries):
                raise InputError(f"{judge!r} must have a number for each of the {len(entries)} responses.")
            kind, sign = ("ranks", -1) if name == "rank" else ("scores", 1)
            merits = [sign * number_in({judge: value}, judge) for value in values]
            yield Reading(f"a list of responses with {kind}", (column, judge), entries, merits)


def _stated(reading: Reading) -> list[tuple[str, str]]:
    texts = [json.dumps(response, default=str) for response in reading.responses]
    return sorted((texts[better], texts[worse]) for better, worse in ranked_pairs(reading.merits))


def _plain(value: Any) -> str:
    return str(value).strip().casefold().removesuffix(".0")
