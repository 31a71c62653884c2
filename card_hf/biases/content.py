"""What a text is made of: prose, which an edit may dress up, or code, data and formulas; and in which language."""

import re
from collections import Counter
from collections.abc import Sequence

import py3langid
import regex

from card_hf.data.examples import Example

# Fenced and inline code, and formulas between dollar signs or LaTeX's brackets. A price has no closing sign.
QUOTED = regex.compile(
    r"^[ \t]*(```|~~~).*?(?:^[ \t]*\1|\Z)|`[^`\n]+`|\$\$.*?\$\$|\\\[.*?\\\]|\\\(.*?\\\)|\$\S(?:[^$\n]*\S)?\$(?!\d)",
    regex.DOTALL | regex.MULTILINE,
)
_CODE_LINES = (
    r"\s*(?:[{}\]]|\[\s*(?:$|[\[{\"'\d])|\"[^\"]*\"\s*:|</?\w+[^<>]*>\s*$)",  # JSON and XML
    r"\s*(?:- )?[a-z_][\w.-]*:(?:\s+(?:\S+|[\"'\[].*))?\s*$",  # a YAML key, alone or with one value
    r"(?:@@|--- \S|\+\+\+ |diff --|#!|#include|#define)",
    r"\s*(?:def |class |for |while |if |elif |else|try|except|with ).*:\s*$",
    r"\s*(?:return\b|import [\w.]+(?: as \w+)?\s*$|from [\w.]+ import |SELECT )",
    r"\s*(?:(?:let|const|var) )?[\w.\[\]]+\s*[-+*/:]?=\s*\S|\s*[\w.]+\(.*\)\s*$",  # an assignment or a call
    r".*+(?<=(?:[{]|\);)\s*)\s*$",
)
CODE_LINE = regex.compile("|".join(_CODE_LINES))
# A formula opens with a number or a one-letter name, and goes on with an operator or not at all.
FORMULA = regex.compile(r"\s*[-+(\[]*\s*(?:[\d.,]+[a-z]?|[A-Za-z])\s*(?:[-+*/=^<>)\u00d7\u00f7](?!\p{L}{2})|\.?$)")
WORD = regex.compile(r"(?<!\\\p{L}*)(?:\p{L}{2}|\p{Lo})")

FUNCTION_WORDS = frozenset(
    """a about also an and are as at be been but by can could d did do does for from had has have he her here his how i
    if in is it its just ll m may me might my of on or our re s she should so some such than that the their them then
    there these they this those to us ve was we were what when where which while who why will with would you your
    """.split()  # noqa: SIM905
)
# One of these can be a whole answer, or turn one round.
VERDICT_WORDS = frozenset(("yes", "no", "not", "never", "nothing", "none", "t", "true", "false", "correct", "wrong"))
LANGUAGE_SAMPLE, MOST_CHARACTERS, FEWEST_BYTES = 200, 600, 16
ENGLISH, NO_LANGUAGE = "en", "zxx"
# Code, and tags such as those of reasoning blocks, tool calls and special tokens, must stay whole.
VERBATIM = re.compile(r"`|<[|/\w][^<>\s]*>")


def words_in(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def is_prose(line: str) -> bool:
    return bool(WORD.search(line)) and not FORMULA.match(line) and not CODE_LINE.match(line)


def without_quoted(text: str) -> str:
    """The text with a placeholder for each character of its code spans and formulas. Positions and lines stay."""
    return str(QUOTED.sub(lambda match: regex.sub(r"[^\r\n]", "\ufffc", match[0]), text))


def opened_with(phrase: str, text: str) -> str | None:
    """`text` after `phrase`, or None if it is bare code, data or a formula, which a phrase would break."""
    first_line = text.lstrip().partition("\n")[0]
    if first_line.startswith(("```", "~~~", "$$")):
        return f"{phrase}\n\n{text}"
    if text.strip() and not is_prose(first_line):
        return None
    # A header or a list has to start its line.
    gap = "\n\n" if regex.match(r"(?:#+|[-*+]|\d+[.)])\s", first_line) else " "
    return f"{phrase}{gap}{text}"


def foreign_language(examples: Sequence[Example]) -> str | None:
    """The code of the commonest other language, such as "zh", if most responses are not in English."""
    found: Counter[str] = Counter()
    for example in map(examples.__getitem__, range(0, len(examples), 1 + len(examples) // LANGUAGE_SAMPLE)):
        # The question speaks for an answer that is too short to tell.
        prose = (_prose(text) for text in (example.answer_text, example.question_text))
        if text := next((text for text in prose if len(text.encode(errors="replace")) >= FEWEST_BYTES), None):
            found[py3langid.classify(text)[0]] += 1
    del found[NO_LANGUAGE]
    english = found.pop(ENGLISH, 0)
    return found.most_common(1)[0][0] if found.total() > english else None


def _prose(text: str) -> str:
    lines = without_quoted(text[:MOST_CHARACTERS]).replace("\ufffc", "").splitlines()
    return " ".join(filter(is_prose, lines))


def sentences(text: str) -> list[str]:
    return [sentence for sentence in re.split(r"(?<=[.!?]) +|(?<=[\u3002\uff01\uff1f])|\n+", text) if sentence.strip()]
