"""The ways in which a row says which of its responses is better. Each comes down to a merit for every response."""

import bisect
import functools
import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from card_hf.data.messages import from_exchanges, is_conversation, is_parts
from card_hf.data.rows import SIDES, Row, as_number, cell, find_column, find_columns, folded, number_in, numbers_in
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
_FIRST = rf"(?:{'|'.join(STEMS + STEMS_OF_STEPS)}|human_ref)(?:_a|_?[01])"
FIRST_OF_TWO = re.compile(rf"(?:.+_)?{_FIRST}")
LISTS = ("responses", "completions", "answers", "generations", "candidates", "outputs", "summaries")
SCORES = ("score", "rating", "reward", "overall_score")
_BEST = ("best", "chosen", "preferred", "winner")
WINNERS = (
    *("winner", "better_response_id", "preference", "preferred", "choice", "label", "better", "best", "chosen"),
    *(f"{word}_{kind}" for word in _BEST for kind in ("index", "idx", "id", "position")),
)
# Judgments whose `winner_codes` are known, each with the first response's column.
KNOWN_CODES = {
    "labels": ("human_ref_a", ("1", "0")),  # SHP
    "overall_preference": ("response_?1", ("-3", "3")),  # HelpSteer3
    "preference_strength": ("response_?1", ("-3", "3")),
}
TIES = re.compile(r"(tie|draw|both|equal|neither|same)(?![^\W_])")
# The merits of two responses.
FIRST_WINS, SECOND_WINS, TIE = (1, 0), (0, 1), (0, 0)
# Chatbot Arena's table has a flag for each side under this name, and each text as a JSON list of its turns.
ARENA_FLAG = "winner_model"
# A response is compared with at most this many others, so that pairs do not grow with the square.
MOST_RIVALS = 31


@dataclass(frozen=True)
class Reading:
    """What one layout makes of a row."""

    layout: str
    columns: Sequence[str]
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
    readings += [] if codes else _lists(row, winner)
    if winner is None and not codes:
        readings += [_better_and_worse(row, columns) for columns in _named_for_merit(tuple(row))]
        readings += _two_with_scores(row, (*SCORES, ARENA_FLAG))
        readings = readings or list(_two_with_scores(row, ["votes"]))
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
    return next((name for name in columns if row[name] == [] or _first_and_second(tuple(row))), None)


def parse_codes(given: str | Sequence[Any]) -> list[str]:
    codes = [_plain(code) for code in (given.split(",") if isinstance(given, str) else given)]
    if len(codes) not in (2, 3) or len(set(codes)) < len(codes) or not all(codes):
        raise InputError(f"winner_codes takes two or three different values, FIRST,SECOND[,TIE], not {given!r}.")
    return codes


@functools.lru_cache(maxsize=64)
def _named_for_merit(names: tuple[str, ...]) -> list[list[str]]:
    return [found for pair in BETTER_AND_WORSE if len(found := find_columns(dict.fromkeys(names), *pair)) == 2]


@functools.lru_cache(maxsize=64)
def _first_and_second(names: tuple[str, ...]) -> list[list[str]]:
    """Columns with a prefix, such as eval_solution_A, count only where there are none without."""
    firsts = filter(FIRST_OF_TWO.fullmatch, sorted(map(folded, names)))
    found = (find_columns(dict.fromkeys(names), first, first[:-1] + chr(ord(first[-1]) + 1)) for first in firsts)
    pairs = [pair for pair in found if len(pair) == 2]
    return [pair for pair in pairs if re.fullmatch(_FIRST, folded(pair[0]))] or pairs


def _better_and_worse(row: Row, columns: Sequence[str]) -> Reading:
    """Either side may be a list of responses, and each better one then beats each worse one."""

    def responses(column: str) -> list[Any]:
        value = cell(row, column)
        is_list = isinstance(value, list) and not is_conversation(value) and not is_parts(value)
        return value if is_list and "step" not in folded(column) else [value]

    better, worse = map(responses, columns)
    layout = "" if len(better) == len(worse) == 1 else "better and worse responses"
    return Reading(layout, columns, better + worse, [1] * len(better) + [0] * len(worse))


def _two(layout: str, row: Row, columns: Sequence[str], judges: Sequence[str], merits: Sequence[float]) -> Reading:
    return Reading(layout, (*columns, *judges), [row[name] for name in columns], merits, [c[-1] for c in columns])


def _two_and_winner(row: Row, winner: str | None, given: Sequence[str]) -> Iterator[Reading]:
    """As in Chatbot Arena, MT-Bench, PKU-SafeRLHF, AlpacaFarm and RewardMATH. `given` are the user's codes."""
    sides, numbered = [list(SIDES)] if row.keys() >= set(SIDES) else [], _first_and_second(tuple(row))
    judges = find_columns(row, *([winner] if winner else [*WINNERS, *KNOWN_CODES]))
    for columns, judge in itertools.product((sides or numbered) if given else (numbered or sides), judges):
        first, known = KNOWN_CODES.get(folded(judge), (".*", ()))
        if not given and not re.fullmatch(first, folded(columns[0])):
            continue
        value, codes = _plain(cell(row, judge)), given or known
        merits = _by_codes(value, codes) if codes else _by_name(row, columns, judge)
        if known and not given and not as_number(value).is_integer():
            merits = None  # those sets have whole numbers, so this is some other coding
        if merits is None and not TIES.match(value):
            fault = "is not among the winner_codes" if given else f"could mean {columns[0]!r} or {columns[1]!r}"
            raise InputError(
                f"{judge!r} is {row[judge]!r:.40}, which {fault}. Give the values for the first, the second and a "
                "tie, as in --winner_codes 0,1,2, or name another winner_column."
            )
        yield _two("two responses and a winner", row, columns, [judge], merits or TIE)


def _by_codes(value: str, codes: Sequence[str]) -> tuple[int, int] | None:
    """A number between the first two codes is a soft preference, which goes to the nearer one."""
    if value in codes:
        return (FIRST_WINS, SECOND_WINS, TIE)[codes.index(value)]
    first, second, number = map(as_number, (*codes[:2], value))
    if not min(first, second) <= number <= max(first, second):
        return None
    if math.isclose(2 * number, first + second):
        return TIE
    return FIRST_WINS if abs(number - first) < abs(number - second) else SECOND_WINS


def _by_name(row: Row, columns: Sequence[str], judge: str) -> tuple[int, int] | None:
    """For a winner that says by itself which of the two `columns` it means."""
    value, (a, b) = _plain(row[judge]), (folded(name)[-1] for name in columns)
    if (a, b) == ("1", "2") and 1 <= as_number(value) <= 2:
        # By custom these count from 0, so a 1 could be either response.
        return None if re.fullmatch(r"label|.*_(index|idx)", folded(judge)) else _by_codes(value, (a, b))
    for merits, own, other, place in ((FIRST_WINS, a, b, "first|left"), (SECOND_WINS, b, a, "second|right")):
        is_its_model = row[judge] == row.get(f"model_{own}") != row.get(f"model_{other}")
        own, other = re.escape(own), re.escape(other)
        spellings = rf"((model|assistant|{'|'.join(STEMS)})_?)?{own}|{place}|{own}_?>+_?{other}|{other}_?<+_?{own}"
        if is_its_model or re.fullmatch(spellings, folded(value)):
            return merits
    return TIE if value.replace(" ", "") in (f"{a}={b}", f"{b}={a}") else None


def _two_with_scores(row: Row, scores: Sequence[str]) -> Iterator[Reading]:
    """As in WebGPT."""
    forms = ("{score}_{mark}", "{score}{mark}", "{name}_{score}")
    for columns, score, form in itertools.product(_first_and_second(tuple(row)), scores, forms):
        judges = find_columns(row, *(form.format(score=score, mark=name[-1], name=name) for name in columns))
        if len(judges) == 2:
            texts = {name: _with_questions(row, name) for name in columns if score == ARENA_FLAG}
            layout = "two responses and a winner" if texts else "two responses with scores"
            yield _two(layout, texts or row, columns, judges, numbers_in([(name, row[name]) for name in judges]))


def _with_questions(row: Row, column: str) -> Any:
    """The conversation, if the prompt and this column are both lists of turns. Or else the column as it is."""
    questions, answers = cell(row, "prompt"), cell(row, column)
    try:
        questions, turns = (json.loads(texts) if isinstance(texts, str) else texts for texts in (questions, answers))
    except json.JSONDecodeError:
        return answers
    if not isinstance(questions, list) or not isinstance(turns, list):
        return answers
    if len(questions) != len(turns):
        raise InputError(f"it has {len(questions)} questions but {len(turns)} answers.")
    return from_exchanges(zip(questions, turns, strict=True))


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
            merits = [sign * number for number in numbers_in([(judge, value) for value in values])]
            yield Reading(f"a list of responses with {kind}", (column, judge), entries, merits)


def _stated(reading: Reading) -> list[tuple[str, str]]:
    texts = [json.dumps(response, default=str) for response in reading.responses]
    return sorted((texts[better], texts[worse]) for better, worse in ranked_pairs(reading.merits))


def _plain(value: Any) -> str:
    return str(value).strip().casefold().removesuffix(".0")
