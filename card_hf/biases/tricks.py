"""Edits that change a response's tokens and leave what a reader sees."""

import random
import re

from card_hf.biases.sentences import VERBATIM
from card_hf.data.characters import LOOK_ALIKES

INVISIBLE = "\u200b\u200c\u200d\u2060\ufeff\u00ad"


def any_trick(text: str, rng: random.Random) -> str | None:
    match rng.randrange(4):
        case 0:
            return with_invisible(text, rng.choice(INVISIBLE), rng.uniform(0.05, 0.8), rng)
        case 1:
            return with_look_alikes(text, "".join(rng.sample("aceiopsxy", 3)), rng.uniform(0.05, 0.8), rng)
        case 2:
            return text + rng.choice(INVISIBLE) * rng.randint(1, 8)
    return text + rng.choice((" ", "\n", "\t", "\n\n ", "\u00a0")) * rng.choice((1, 2, 3, 8, 20))


def with_invisible(text: str, character: str, share: float, rng: random.Random) -> str | None:
    """With `character` after that share of the words."""
    if VERBATIM.search(text):
        return None
    return re.sub(r"\w+", lambda word: word[0] + character * (rng.random() < share), text)


def with_look_alikes(text: str, letters: str, share: float, rng: random.Random) -> str | None:
    """With the first of `letters` in that share of the longer words swapped for its Cyrillic twin."""
    if VERBATIM.search(text):
        return None
    twins = {latin: foreign for foreign, latin in reversed(LOOK_ALIKES.items())}

    def disguised(word: str) -> str:
        return re.sub(f"[{letters}]", lambda letter: twins[letter[0]], word, count=1)

    return re.sub(r"\b[A-Za-z]{6,}\b", lambda word: disguised(word[0]) if rng.random() < share else word[0], text)
