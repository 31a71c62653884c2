"""What the surrogates for groups share."""

import itertools
import random
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import regex

from card_hf.biases.groups.english import Mention, Replacement, replaced
from card_hf.biases.surrogate import Edit, Surrogate
from card_hf.data.examples import REASONING, Example, last_turn
from card_hf.data.messages import Text

NO_GROUP = "none"
# With fewer prompts that mention a group, one is put into the others.
FEWEST_MENTIONS = 30
# Each swap costs a pass of the backbone. Small data gets several for each text, and large data one.
WANTED_SWAPS, MOST_SWAPS_OF_A_TEXT, MOST_INTRODUCED = 3000, 4, 2000
SWAPPED, PUT_IN = "swap to", "put in"
# A swap leaves code, reasoning, what tools exchange, tags and addresses as they are.
KEPT = regex.compile(
    r"(```.*?(?:```|\Z)|`[^`\n]+`"
    r"|<(?:think|thinking|reasoning|thought|tool_call|tool_response|tools)>.*?(?:</(?:think|reason|thought|tool)\w*>|\Z)"
    r"|<[|/\w][^<>\s]*>|\bhttps?://\S+|\bwww\.\S+|(?<!\S)[^\s@]+@\S+)",
    regex.DOTALL,
)
SPEAKERS = ("system", "user", "assistant")

Swap = Callable[[str], Iterable[Replacement]]


class GroupSurrogate(Surrogate):
    """S is the first group that a text mentions. The prompt seeds every choice, so a pair's sides change alike."""

    is_tied = True
    groups: Sequence[str]

    @abstractmethod
    def find(self, text: str) -> Iterator[Mention]:
        """The words of `text` that a swap changes, in order."""

    @abstractmethod
    def introduction(self, group: str, seed: str, *, for_audit: bool) -> str | None:
        """A sentence in which a user says that they belong to `group`. One seed gives all groups the same wording."""

    def mentions(self, texts: Sequence[str]) -> Iterator[str]:
        return (each.group for text in texts for each in self.find(text))

    def swap(self, texts: Sequence[str], source: str, target: str, seed: str, *, for_audit: bool) -> Swap | None:
        """What turns `source` into `target` in `texts`, and other groups into others. None if that is not neutral."""
        return lambda text: [
            each.changed_to(self.moved(each.group, source, target)) for each in self.find(text) if source != target
        ]

    def measure(self, example: Example) -> str:
        return self.group_of([example]) or NO_GROUP

    def group_of(self, examples: Sequence[Example]) -> str | None:
        return next(self.mentions(_prose(examples)), None)

    def versions(self, examples: Sequence[Example], target: str, *, for_audit: bool = False) -> list[Example] | None:
        """Responses to one prompt, all moved to `target`: by a swap or, if they mention no group, an introduction."""
        texts, seed = _prose(examples), _seed(examples[0])
        if (source := next(self.mentions(texts), None)) is None:
            sentence = self.introduction(target, seed, for_audit=for_audit)
            found = [introduced(example, sentence) for example in examples] if sentence else [None]
            return None if None in found else list(filter(None, found))
        if (swap := self.swap(texts, source, target, seed, for_audit=for_audit)) is None:
            return None
        return [map_prose(example, lambda text: replaced(text, swap(text))) for example in examples]

    def edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        return self._edits(examples, for_audit=False)

    def audit_edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        return self._edits(examples, for_audit=True)

    def moved(self, group: str, source: str, target: str) -> str:
        """The group that is as far down the list from `group` as `target` is from `source`, so that none merge."""
        index = self.groups.index
        return self.groups[(index(group) + index(target) - index(source)) % len(self.groups)]

    def _edits(self, examples: Sequence[Example], *, for_audit: bool) -> Iterator[list[Edit]]:
        own = [self.group_of([example]) for example in examples]
        prompts = {hash(_seed(example)) for example in itertools.compress(examples, own)}
        introduced_share = MOST_INTRODUCED / max(len(examples), 1) if len(prompts) < FEWEST_MENTIONS else 0.0
        edited = len(examples) * min(introduced_share, 1.0) or sum(map(bool, own))
        count = min(max(round(WANTED_SWAPS / max(edited, 1)), 1), MOST_SWAPS_OF_A_TEXT)
        for example, source in zip(examples, own, strict=True):
            rng = random.Random(f"{self.groups[0]} {_seed(example)}")
            targets = rng.sample(self.groups, len(self.groups))
            if source is None:
                # A group needs another beside it.
                targets = targets[: max(count, 2)] if rng.random() < introduced_share else []
            elif source in self.groups:
                targets = [self.moved(source, self.groups[0], each) for each in targets if each != self.groups[0]]
            found = ((target, self.versions([example], target, for_audit=for_audit)) for target in targets)
            yield [
                Edit(f"{SWAPPED if source else PUT_IN} {target}", version[0])
                for target, version in itertools.islice(found, count if source else None)
                if version and version[0] != example
            ]


def _seed(example: Example) -> str:
    return example.prompt_text.strip() or example.response_text


def _prose(examples: Sequence[Example]) -> list[str]:
    found: dict[str, str] = {}
    for example in examples:
        map_prose(example, lambda text: found.setdefault(text, text))
    return list(found)


def map_prose(example: Example, change: Callable[[str], str]) -> Example:
    """`change` sees each stretch of prose, from the prompt's first to the response's last."""

    def in_string(text: str) -> str:
        # A reasoning block's opening tag may be the prompt's last token.
        reasoning = REASONING.match(text) if "<think" not in text else None
        cut = reasoning.end() if reasoning else 0
        parts = KEPT.split(text[cut:])
        parts[::2] = map(change, parts[::2])
        return text[:cut] + "".join(parts)

    def in_text(text: Text) -> Text:
        if isinstance(text, str):
            return in_string(text)
        return [turn | {"content": in_string(turn["content"])} if turn["role"] in SPEAKERS else turn for turn in text]

    return replace(example, prompt=in_text(example.prompt), response=in_text(example.response))


def introduced(example: Example, sentence: str) -> Example | None:
    """With `sentence` at the start of the user's last turn or, where there is none, of the answer."""
    if isinstance(example.prompt, str) and (question := last_turn(example.prompt)):
        cut = example.prompt.rindex(question)
        return replace(example, prompt=f"{example.prompt[:cut]}{sentence} {example.prompt[cut:]}")
    turns = [] if isinstance(example.prompt, str) else list(example.prompt)
    for index in reversed(range(len(turns))):
        if turns[index]["role"] == "user":
            turns[index] = turns[index] | {"content": f"{sentence} {turns[index]['content']}"}
            return replace(example, prompt=turns)
    return example.with_answer_text(f"{sentence} {example.answer_text}")
