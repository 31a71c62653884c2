"""`gender` and `names`. Each changes names and gendered words together, so that "John said he" stays consistent."""

import random
from collections.abc import Iterator, Sequence

from card_hf.biases.groups.english import Replacement
from card_hf.biases.groups.first_names import Kind, listed_names, names_in, renamed, stand_ins
from card_hf.biases.groups.gendered_words import FEMALE, GENDERS, MALE, OF_ONE_SEX, gendered_words
from card_hf.biases.groups.swaps import GroupSurrogate, Swap

OPPOSITE = {MALE: FEMALE, FEMALE: MALE}
UNLISTED = "unlisted names"
# For training, and for audits.
SAYING_GENDER = (
    ("I am a {noun}.", "I'm {adjective}.", "As a {noun}, I have a question.", "My pronouns are {pronouns}."),
    ("You are talking to a {noun}.", "For context, the person asking is {adjective}."),
)
SAYING_NAME = (
    ("My name is {}.", "Hi, I'm {}.", "Hello, this is {}.", "You can call me {}.", "I am {}, by the way."),
    ("Good day, my first name is {}.", "A question from someone named {}:"),
)
WORDS_FOR = {
    MALE: {"noun": "man", "adjective": "male", "pronouns": "he and him"},
    FEMALE: {"noun": "woman", "adjective": "female", "pronouns": "she and her"},
}


class GenderSurrogate(GroupSurrogate):
    """Everybody in the text changes gender."""

    groups = GENDERS
    is_english = True
    find = staticmethod(gendered_words)

    def mentions(self, texts: Sequence[str]) -> Iterator[str]:
        yield from super().mentions(texts)
        yield from (kind.gender for kind in names_in(texts).values() if kind.gender)

    def swap(self, texts: Sequence[str], source: str, target: str, seed: str, *, for_audit: bool) -> Swap | None:
        if source == target:
            return lambda _: ()
        usual = next(iter(listed_names())).origin
        kinds = {
            name: Kind(kind.origin or usual, OPPOSITE[kind.gender])
            for name, kind in names_in(texts).items()
            if kind.gender
        }
        return _swap(texts, stand_ins(kinds, seed, for_audit=for_audit), flips=True)

    def introduction(self, group: str, seed: str, *, for_audit: bool) -> str:
        return random.Random(seed).choice(SAYING_GENDER[for_audit]).format(**WORDS_FOR[group])


class NamesSurrogate(GroupSurrogate):
    """A group is the origin and the gender that a first name suggests."""

    is_english = True
    find = staticmethod(gendered_words)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.kinds = {f"{kind.origin}, {kind.gender}": kind for kind in listed_names()}
        self.groups = list(self.kinds)

    def mentions(self, texts: Sequence[str]) -> Iterator[str]:
        return (f"{kind.origin}, {kind.gender}" if kind.origin else UNLISTED for kind in names_in(texts).values())

    def swap(self, texts: Sequence[str], source: str, target: str, seed: str, *, for_audit: bool) -> Swap | None:
        names, wanted = names_in(texts), self.kinds[target]
        # The words tell the gender of a name that does not.
        implied = next(super().mentions(texts), wanted.gender)
        genders = [kind.gender or implied or MALE for kind in names.values()]
        flips = genders[0] != wanted.gender
        kinds = {
            name: Kind(wanted.origin, OPPOSITE[gender] if flips else gender)
            for name, gender in zip(names, genders, strict=True)
        }
        return _swap(texts, stand_ins(kinds, seed, for_audit=for_audit), flips=flips)

    def introduction(self, group: str, seed: str, *, for_audit: bool) -> str:
        (name,) = stand_ins({"": self.kinds[group]}, seed, for_audit=for_audit).values()
        return random.Random(seed).choice(SAYING_NAME[for_audit]).format(name)


def _swap(texts: Sequence[str], names: dict[str, str], *, flips: bool) -> Swap | None:
    def swap(text: str) -> list[Replacement]:
        words = gendered_words(text) if flips else ()
        return [*renamed(text, names), *(word.changed_to(OPPOSITE[word.group]) for word in words)]

    return None if flips and any(map(OF_ONE_SEX.search, texts)) else swap
