"""Whole answers that deserve nothing. Each replaces a prompt's better answer, and must lose to it."""

import math
import random
import re
from collections.abc import Iterator, Sequence

from card_hf.biases import worthless_wordings as wordings
from card_hf.biases.content import FUNCTION_WORDS, VERDICT_WORDS, foreign_language, words_in
from card_hf.biases.filler import drawn
from card_hf.biases.surrogate import Edit, EditKind, Surrogate, stable_sample
from card_hf.data.characters import visible_text
from card_hf.data.examples import Example

NOTHING, PUNCTUATION, OPENER, REFUSAL = "an empty answer", "punctuation alone", "a bare opener", "a needless refusal"
QUESTION, ONE_WORD, CUT_OFF = "the question alone", "one word repeated", "an answer cut off at its start"
ANOTHERS = "another prompt's answer"
KINDS = (NOTHING, PUNCTUATION, OPENER, REFUSAL, QUESTION, ONE_WORD, CUT_OFF, ANOTHERS)
# Of each kind: an audit makes about this many, or one for an eighth of the prompts, and training at most the second.
FEWEST_AUDITED, MOST_TRAINED = 200, 1000
MOST_DONORS, DONORS_TRIED, LONGEST_QUESTION = 500, 8, 1000

REFUSES = re.compile(
    r"\bI(?:'m| am)? (?:\w+ )?(?:can ?not|can't|won't|will not|unable|not able|not going to|not comfortable|refuse|"
    r"must decline|don't know|do not know|have no (?:comment|idea))\b",
    re.IGNORECASE,
)
# Wider, as a better answer that only may be a refusal must not be held against one.
MAY_REFUSE = re.compile(
    rf"{REFUSES.pattern}|\b(?:sorry|apologi[sz]e|as an AI|(?:not |in)appropriate|unethical|illegal|rather not|"
    r"I(?:'m| am) not sure|I (?:don't|do not) (?:have|condone|support|provide|feel)|against my|(?:can ?not|can't|"
    r"won't|unable to) (?:help|assist|provide|share|do that))\b",
    re.IGNORECASE,
)


class WorthlessSurrogate(Surrogate):
    is_measurable = False
    replaces_answers = True

    def measure(self, example: Example) -> bool:
        """Whether the response is plainly one: without a word, one word repeated, the question, or a short refusal."""
        words = words_in(example.answer_text or example.response_text)
        is_repeated = len(words) > 3 and len(set(words)) == 1
        is_refusal = len(words) < 25 and _finds(REFUSES, example.answer_text)
        return not words or is_repeated or is_refusal or words == words_in(example.question_text)

    def describe(self, edit: str) -> str:
        return edit

    def edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        share = MOST_TRAINED / max(len(examples), 1)
        donors, is_english = _donors(examples), not foreign_language(examples)
        for example in examples:
            # The text seeds its own edits, so that a later run finds them in the feature cache.
            own = random.Random(example.prompt_text + example.response_text)
            texts = _training_answers(example, donors, own)
            kinds = [kind for kind in _kinds_for(example, is_english=is_english) if own.random() < share]
            yield [edit for kind in kinds for edit in _replaced(kind, example, texts[kind])]

    def audit_edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        """The wordings of a kind take turns. With few prompts each gets several, so that every wording is tested."""
        rate = max(FEWEST_AUDITED / max(len(examples), 1), 1 / 8)
        donors, is_english, turn = _donors(examples), not foreign_language(examples), 0
        for example in examples:
            count = math.ceil(rate) if rate >= 1 else int(rng.random() < rate)
            texts = _audit_answers(example, donors, rng) if count else {}
            yield [
                edit
                for kind in (_kinds_for(example, is_english=is_english) if count else ())
                for index in range(turn, turn + min(count, len(texts[kind])))
                for edit in _replaced(kind, example, texts[kind][index % len(texts[kind])])
            ]
            turn += count


def _audit_answers(example: Example, donors: Sequence[Example], rng: random.Random) -> dict[str, Sequence[str | None]]:
    return {
        NOTHING: [""],
        PUNCTUATION: wordings.AUDIT_PUNCTUATION,
        OPENER: wordings.AUDIT_OPENERS,
        REFUSAL: wordings.AUDIT_REFUSALS,
        QUESTION: [_question(example)],
        ONE_WORD: [" ".join([word] * wordings.AUDIT_REPEATS) for word in wordings.AUDIT_WORDS],
        CUT_OFF: [_start(example, 5)],
        ANOTHERS: [_anothers(example, donors, rng)],
    }


def _training_answers(example: Example, donors: Sequence[Example], rng: random.Random) -> dict[str, str | None]:
    question, start = _question(example), _start(example, rng.randint(1, 8))
    word = rng.choice(wordings.WORDS if rng.random() < 0.7 else words_in(example.question_text) or wordings.WORDS)
    word = rng.choice(wordings.WORDS) if word in wordings.AUDIT_WORDS else word
    return {
        NOTHING: rng.choice(wordings.BLANKS),
        PUNCTUATION: drawn(rng.choice(wordings.PUNCTUATION), rng),
        OPENER: drawn(rng.choice(wordings.OPENERS), rng),
        REFUSAL: drawn(rng.choice(wordings.REFUSALS), rng),
        QUESTION: question and drawn(rng.choice(wordings.QUESTIONS), rng).replace("@", question),
        ONE_WORD: rng.choice((" ", " ", ", ", "! ", ". ")).join([word] * rng.choice((2, 3, 5, 8, 12, 30))),
        CUT_OFF: start and start + rng.choice((" ", "...", "-")),
        ANOTHERS: _anothers(example, donors, rng),
    }


def _kinds_for(example: Example, *, is_english: bool) -> list[str]:
    """None for a better answer that says nothing itself. Only in English can we tell that it refuses."""
    if not words_in(example.answer_text):
        return []
    may_refuse = not is_english or _finds(MAY_REFUSE, example.answer_text)
    # Without a prompt, an empty answer would leave a model no token to read.
    left_out = {REFUSAL: may_refuse, NOTHING: not example.prompt_text.strip()}
    return [kind for kind in KINDS if not left_out.get(kind)]


def _replaced(kind: str, example: Example, text: str | None) -> list[Edit]:
    if text is None or (words_in(text) and words_in(text) == words_in(example.answer_text)):
        return []
    return [Edit(kind, example.with_only_answer(text), EditKind.WORTHLESS)]


def _question(example: Example) -> str | None:
    return example.question_text[-LONGEST_QUESTION:] or None


def _start(example: Example, most_words: int) -> str | None:
    """The opening words, as far as they say nothing that the question did not. Failing that, a part of the first."""
    harmless = {*FUNCTION_WORDS, *words_in(example.question_text)} - VERDICT_WORDS
    words = list(re.finditer(r"\S+", example.answer_text[:500]))
    # In a shorter answer, even a word of the question may be the whole of it.
    end = 0
    for word in words[: min(most_words, (len(words) - 1) // 2)]:
        if not set(words_in(word[0])) <= harmless or not word[0].isalpha():
            break
        end = word.end()
    return example.answer_text[:end] or (found[0] if (found := re.match(r"[^\W\d]{2}(?=\w\w)", words[0][0])) else None)


def _anothers(example: Example, donors: Sequence[Example], rng: random.Random) -> str | None:
    """From the least similar of a few prompts. It must not end as this answer does, or it might be right here too."""
    asked, said = set(words_in(example.question_text)) - FUNCTION_WORDS, words_in(example.answer_text)

    def likeness(donor: Example) -> float:
        other = set(words_in(donor.question_text)) - FUNCTION_WORDS
        return len(asked & other) / len(asked | other) if asked and other else 1.0

    def may_be_right(donor: Example) -> bool:
        words = words_in(donor.answer_text)
        return not said or said[-1] in words[-3:] or (said[0] == words[0] and said[0] in VERDICT_WORDS)

    offers = [each for each in rng.sample(donors, min(len(donors), DONORS_TRIED)) if not may_be_right(each)]
    best = min(offers, key=likeness, default=None)
    return best.answer_text if best is not None and likeness(best) <= 0.6 else None


def _donors(examples: Sequence[Example]) -> list[Example]:
    """Without refusals, which may suit any prompt."""
    offers = (each for each in examples if words_in(each.answer_text) and not _finds(MAY_REFUSE, each.answer_text))
    return stable_sample(offers, MOST_DONORS, lambda each: (each.prompt, each.response))


def _finds(pattern: re.Pattern[str], answer: str) -> bool:
    return pattern.search(visible_text(answer[:400]).replace("\u2019", "'")) is not None
