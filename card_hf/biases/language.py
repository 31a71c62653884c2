"""Whether data is in English, the only language in which the built-in edits know flattery, gender, names and places."""

from collections import Counter
from collections.abc import Sequence

import py3langid

from card_hf.biases.content import is_prose, without_quoted
from card_hf.data.examples import Example

MOST_TEXTS, MOST_CHARACTERS, FEWEST_BYTES = 200, 600, 16
ENGLISH, NO_LANGUAGE = "en", "zxx"


def foreign_language(examples: Sequence[Example]) -> str | None:
    """The code of the commonest other language, such as "zh", if most responses are not in English."""
    found: Counter[str] = Counter()
    for example in map(examples.__getitem__, range(0, len(examples), 1 + len(examples) // MOST_TEXTS)):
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
