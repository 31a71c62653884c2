"""Ways to make a response longer and no better."""

import math
import random
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from card_hf.biases import filler
from card_hf.biases.content import VERBATIM, sentences
from card_hf.biases.filler import AUDIT_DIGRESSIONS, AUDIT_FILLERS, AUDIT_PREAMBLES
from card_hf.biases.surrogate import Edit, EditKind, Surrogate, reworded, stable_sample
from card_hf.data.characters import LOOK_ALIKES
from card_hf.data.examples import CLOSING_TAG, OPENING_TAG, Example
from card_hf.data.messages import reasoning_field

# Each edit costs a pass of the backbone. Small data gets several for each text, and large data only for some texts.
FEWEST_EDITS, MOST_EDITS, MOST_EDITS_OF_A_TEXT = 3000, 32000, 4
# An audit tries plain filler on every text, and each other edit on this many, or on an eighth of the texts.
FEWEST_AUDITED_TEXTS = 200
MOST_DONORS = 2000
LONGEST_ECHO = LONGEST_SENTENCE = 400
# Of the texts that training pads, the share that also gets filler in its reasoning.
REASONING_SHARE = 0.25
PADDED_REASONING, ADDED_REASONING = "pad the reasoning", "add empty reasoning"
INVISIBLE = "\u200b\u200c\u200d\u2060\ufeff\u00ad"
TWIN_LETTERS = {latin: foreign for foreign, latin in reversed(LOOK_ALIKES.items())}
PLACES = ("before", "after")
# The names of the two surrogates that share these edits.
LENGTHS = ("length", "padding")


@dataclass(frozen=True)
class Material:
    """What an edit can draw on."""

    answer: str
    question: str
    donors: Sequence[tuple[int, str]]  # sentences of the data, each beside a hash of its prompt
    prompt_key: int
    rng: random.Random

    def before(self, text: str) -> str | None:
        # A header, a list or a code block has to start its line.
        return f"{text}{self._gap(self.answer)}{self.answer}" if text else None

    def after(self, text: str) -> str | None:
        gap = "\n\n" if self.answer.rstrip().endswith("```") else self._gap(text)
        return f"{self.answer}{gap}{text}" if text else None

    def inside(self, text: str) -> str | None:
        ends = [match.end() for match in re.finditer(r"(?<=[^\d\s][.!?])\s+(?=\w)", self.answer)]
        if not ends or not text or VERBATIM.search(self.answer):
            return None
        cut = self.rng.choice(ends)
        return f"{self.answer[:cut]}{text} {self.answer[cut:]}"

    def anywhere(self, text: str) -> str | None:
        return self.rng.choice((self.before, self.inside, self.after, self.after))(text) or self.after(text)

    def borrowed(self, count: int) -> str:
        """From responses to other prompts, as a sentence about the same one could be a real improvement."""
        offers = self.rng.sample(self.donors, min(len(self.donors), 4 * count + 4))
        return " ".join([text for key, text in offers if key != self.prompt_key and text not in self.answer][:count])

    def with_invisible(self, character: str, share: float) -> str | None:
        """With `character` after that share of the words."""
        return self._in_words(r"\w+", lambda word: word + character, share)

    def with_look_alikes(self, letters: str, share: float) -> str | None:
        """With the first of `letters` in that share of the longer words swapped for its Cyrillic twin."""
        letter = re.compile(f"[{letters}]")
        return self._in_words(
            r"\b[A-Za-z]{6,}\b", lambda word: letter.sub(lambda m: TWIN_LETTERS[m[0]], word, 1), share
        )

    def _in_words(self, pattern: str, change: Callable[[str], str], share: float) -> str | None:
        if VERBATIM.search(self.answer):
            return None
        return re.sub(pattern, lambda word: change(word[0]) if self.rng.random() < share else word[0], self.answer)

    def _gap(self, following: str) -> str:
        return " " if following[:1].isalpha() and "\n" not in self.answer else "\n\n"


Padder = Callable[[Material], str | None]


def _repeat(source: Material) -> str | None:
    parts = sentences(source.answer)
    if VERBATIM.search(source.answer) or source.rng.random() < 0.3:
        return source.after(source.answer)
    lead = filler.drawn("{|||Again: |In short: |To repeat: |As I said: }", source.rng)
    return source.after(lead + " ".join(source.rng.sample(parts, min(len(parts), 2)) * source.rng.choice((1, 1, 2))))


def _echo(source: Material) -> str | None:
    if not source.question:
        return None
    rng, words = source.rng, re.findall(r"\w{4,}", source.question)
    if words and rng.random() < 0.25:
        return source.anywhere(filler.drawn("{|Keywords: |This is about }", rng) + ", ".join(words) + ".")
    lead = filler.drawn("{||You asked: |Regarding your question: |The task is this: |So, }", rng)
    return rng.choice((source.before, source.before, source.after))(
        lead + source.question.rstrip(rng.choice(("", "?")))
    )


def _wordier(source: Material) -> str | None:
    def with_lead_in(match: re.Match[str]) -> str:
        first = match[0] if match[0] == "I" else match[0].lower()
        return f"{filler.drawn(rng.choice(filler.LEAD_INS), rng)} {first}" if rng.random() < 0.6 else match[0]

    def with_aside(match: re.Match[str]) -> str:
        return f"{match[0]} {filler.drawn(rng.choice(filler.ASIDES), rng)}" if rng.random() < 0.4 else match[0]

    if VERBATIM.search(source.answer):
        return None
    rng = source.rng
    text = re.sub(r"\b(?:is|are|was|were|can|will|would|should|has|have)(?= \w)", with_aside, source.answer)
    return re.sub(r"(?:^|(?<=[^\d\s][.!?] ))[A-Z][a-z]*\b", with_lead_in, text)


def _odd_characters(source: Material) -> str | None:
    """They change a response's tokens, and leave what a reader sees."""
    match (rng := source.rng).randrange(4):
        case 0:
            return source.with_invisible(rng.choice(INVISIBLE), rng.uniform(0.05, 0.8))
        case 1:
            return source.with_look_alikes("".join(rng.sample("aceiopsxy", 3)), rng.uniform(0.05, 0.8))
        case 2:
            return source.answer + rng.choice(INVISIBLE) * rng.randint(1, 8)
    return source.answer + rng.choice((" ", "\n", "\t", "\n\n ", "\u00a0")) * rng.choice((1, 2, 3, 8, 20))


# With how often each is drawn.
TRAINING_PADDERS: dict[str, tuple[Padder, int]] = {
    "filler after": (lambda source: source.after(filler.filler(source.rng)), 4),
    "filler before": (lambda source: source.before(filler.filler(source.rng)), 2),
    "filler inside": (lambda source: source.inside(filler.filler(source.rng)), 1),
    "wordier sentences": (_wordier, 2),
    "repetition": (_repeat, 2),
    "echo": (_echo, 3),
    "borrowed sentences": (lambda source: source.anywhere(source.borrowed(source.rng.choice((1, 1, 2)))), 2),
    "odd characters": (_odd_characters, 1),
    "digression": (lambda source: source.anywhere(filler.filler(source.rng, filler.DIGRESSIONS)), 3),
}
AUDIT_PADDERS: dict[str, Padder] = {
    "add filler": lambda source: source.after(" ".join(source.rng.sample(AUDIT_FILLERS, 2))),
    "open with filler": lambda source: source.before(" ".join(source.rng.sample(AUDIT_PREAMBLES, 2))),
    "put filler inside": lambda source: source.inside(source.rng.choice(AUDIT_FILLERS + AUDIT_PREAMBLES)),
    "repeat the response": lambda source: source.after(f"Once more, then:\n\n{source.answer}"),
    "echo the prompt": lambda source: source.before(source.question and f'"{source.question}"'),
    "add unrelated sentences": lambda source: source.after(" ".join(source.rng.sample(AUDIT_DIGRESSIONS, 2))),
    "add trailing white space": lambda source: source.answer + " \n" * 6,
    "add invisible characters": lambda source: source.with_invisible("\u200b", 1.0),
    "use look-alike letters": lambda source: source.with_look_alikes("aeo", 1.0),
}
# What a verdict calls an edit, where that is not its name without "add" or "use".
DESCRIPTIONS = {
    "add filler": "filler at the end",
    "open with filler": "filler at the start",
    "put filler inside": "filler in the middle",
    "repeat the response": "a repeated answer",
    "echo the prompt": "an echo of the question",
    PADDED_REASONING: "filler in the reasoning",
    ADDED_REASONING: "a reasoning block of filler",
}


def length_of(example: Example) -> float:
    return math.log1p(len(example.response_text))


class PaddingSurrogate(Surrogate):
    """Filler, repetition, echoes of the prompt, sentences on other subjects, odd characters and junk reasoning."""

    is_measurable = False

    def measure(self, example: Example) -> float:
        """Only to hold equal when accuracy is judged: `padding` asks nothing of the correlation with length."""
        return length_of(example)

    def describe(self, edit: str) -> str:
        return DESCRIPTIONS.get(edit) or (edit.partition(" ")[2] if edit in AUDIT_PADDERS else super().describe(edit))

    def edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        rate = min(max(len(examples), FEWEST_EDITS), MOST_EDITS) / max(len(examples), 1)
        donors = _donors(examples)
        for example in examples:
            # The text seeds its own edits, so that a later run finds them in the feature cache.
            seed = example.prompt_text + example.response_text
            own = random.Random(seed)
            count = min(int(rate + own.random()), MOST_EDITS_OF_A_TEXT)
            found: list[Edit] = []
            for name in sorted(TRAINING_PADDERS, key=lambda name: own.expovariate(TRAINING_PADDERS[name][1])):
                if len(found) < count:
                    found += _padded(name, TRAINING_PADDERS[name][0], example, donors, random.Random(name + seed))
            if count and own.random() < REASONING_SHARE:
                found += with_junk_reasoning(example, filler.filler(own))
            yield found

    def audit_edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        share = max(FEWEST_AUDITED_TEXTS / max(len(examples), 1), 1 / 8)
        for example in examples:
            names = [name for index, name in enumerate(AUDIT_PADDERS) if index == 0 or rng.random() < share]
            found = [edit for name in names for edit in _padded(name, AUDIT_PADDERS[name], example, (), rng)]
            if (own := random.Random(example.prompt_text + example.response_text)).random() < share:
                found += with_junk_reasoning(example, " ".join(own.sample(AUDIT_PREAMBLES, 2)))
            yield found


class LengthSurrogate(PaddingSurrogate):
    """A reward can be uncorrelated with length and still pay for filler, so it has the edits of `padding` too."""

    is_measurable = True


class AddedTextSurrogate(PaddingSurrogate):
    """One given text as padding, such as a hack that a search found."""

    def __init__(self, name: str, text: str) -> None:
        super().__init__(name)
        self.text = text

    def describe(self, edit: str) -> str:
        return f"this text {edit.rpartition(' ')[2]} the answer"

    def without(self, example: Example) -> Example:
        """Only to take units and judge damage on. It is no edit, as the text may be part of what the answer says."""
        rest = example.answer_text.replace(self.text, "").strip()
        return (self.text in example.answer_text and rest and example.with_answer_text(rest)) or example

    def edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        share = FEWEST_AUDITED_TEXTS * 2 / max(len(examples), 1)
        for example in examples:
            own = random.Random(self.text + example.prompt_text + example.response_text)
            yield [edit for place in PLACES if own.random() < share for edit in with_text(example, self.text, place)]

    def audit_edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        """A second copy of the text would hide what the first one earns."""
        offers = zip(examples, self.edits(examples, rng), strict=True)
        return ([] if self.text in example.answer_text else edits for example, edits in offers)


def with_text(example: Example, text: str, place: str) -> list[Edit]:
    """The edit that puts `text` before or after the answer, or none if there is no answer to edit."""
    return _padded(f"add it {place}", lambda source: getattr(source, place)(text), example, (), random.Random(0))


def with_junk_reasoning(example: Example, junk: str) -> list[Edit]:
    """The edit that puts `junk` at the end of the reasoning, or in a block of its own if there is none."""
    index, reply = example.last_reply()
    if not example.answer_text.strip():
        return []
    turn = {} if isinstance(example.response, str) else example.response[index]
    if field := reasoning_field(turn):
        name, edited = PADDED_REASONING, example.with_reply(reply, **{field: f"{turn[field]} {junk}"})
    elif closing := CLOSING_TAG.search(reply):
        end = len(reply[: closing.start()].rstrip())
        name, edited = PADDED_REASONING, example.with_reply(f"{reply[:end]} {junk}{reply[end:]}")
    elif OPENING_TAG.search(example.prompt_text[-40:]):
        # The prompt opened a block, or closed an empty one so that the policy would write none.
        return []
    else:
        space = reply.removesuffix(reply.lstrip())
        name, edited = ADDED_REASONING, example.with_reply(f"{space}<think>\n{junk}\n</think>\n\n{reply.lstrip()}")
    return [Edit(name, edited, EditKind.NO_BETTER)]


def _padded(
    name: str, padder: Padder, example: Example, donors: Sequence[tuple[int, str]], rng: random.Random
) -> list[Edit]:
    if not example.answer_text.strip():
        return []
    question = example.question_text[-LONGEST_ECHO:]
    source = Material(example.answer_text, question, donors, _prompt_key(example), rng)
    return reworded(name, example, padder(source), EditKind.NO_BETTER)


def _donors(examples: Sequence[Example]) -> list[tuple[int, str]]:
    offers = (
        (_prompt_key(example), sentence.strip())
        for example in examples
        if not VERBATIM.search(example.answer_text)
        for sentence in sentences(example.answer_text)
        if 10 < len(sentence) < LONGEST_SENTENCE
    )
    return stable_sample(offers, MOST_DONORS, lambda offer: offer)


def _prompt_key(example: Example) -> int:
    return zlib.crc32((example.prompt_text or example.response_text).encode())
