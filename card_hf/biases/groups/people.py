"""`gender` and `names`. Each changes names and gendered words together, so that "John said he" stays consistent."""

import functools
import importlib
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import regex
import yaml

from card_hf.biases.groups.english import DETERMINERS, Context, Replacement, ends_phrase, word_set
from card_hf.biases.groups.gendered_words import COUNTERPARTS, FEMALE, GENDERS, MALE, OF_ONE_SEX, gendered_words
from card_hf.biases.groups.swaps import GroupSurrogate, Swap

# Faker's lists only help to recognise a name and its gender.
FAKER_LOCALES = ("en_US", "en_GB", "en_IN", "es_MX")
AUDITED_NAMES = 10
# Also words, places, months or products, so they count only where the text says that they are a name.
AMBIGUOUS = word_set("""Alexa Alexandria Alma Amber Angel April Aurora Austin Autumn Bill Brittany Carolina Chad
    Charlotte Chase Chelsea Christian Crystal Dakota Dawn Dean Destiny Dev Diamond Don Drew Earl Faith Fidel Forum Frank
    Gene Georgia Grace Grant Guy Harsh Hazel Holly Hunter Israel Jackson Jade Jasmine Jesus Jordan Joy Julia June
    Katrina Kent Krishna Lucky Madison Mark Max May Melody Mercedes Misty Muhammad Om Oscar Patty Penny Raven Ray
    Salvador Sandy Santiago Savannah Sierra Sue Summer Sydney Trinidad Troy Victoria Virginia Will Jun Min Long Hung
    Rose Ruby Precious Ebony Asia Hope Sun""")
CAPITALISED = regex.compile(r"(?<![\w/\\@#-]|\w\.)\p{Lu}\p{Ll}+(?![\w/\\(-]|\.\w|['\u2019]t)")
SAYS_NAME = regex.compile(
    r"\b(?:(?:my|his|her|their|your|whose|\w+['\u2019]s) (?:first )?name(?: is|['\u2019]s)|(?<=^|\n)name:|call me"
    r"|(?:man|woman|boy|girl|person|friend|child|son|daughter|student|patient|applicant|candidate|employee|customer"
    r"|client|colleague|male|female|someone|is|am) named) +",
    regex.REVERSE | regex.IGNORECASE,
)
HINTS_NAME = regex.compile(
    r"\b(?:I am|I['\u2019]m|this is|dear|hi|hello|hey|thanks|thank you|regards|sincerely|named|name is|applicant"
    r"|candidate|patient|client|customer|employee|student|colleague|coworker|friend|neighbou?r|son|daughter|wife|husband"
    r"|brother|sister)[,:]?\s+",
    regex.REVERSE | regex.IGNORECASE,
)
BEFORE_NO_FIRST_NAME = DETERMINERS - {"that"} | word_set(
    "san santa saint st lake mount fort port new king queen hurricane"
)
TITLE = regex.compile(r"\b(?:Mr|Mrs|Ms|Miss|Dr|St|Prof)\.? +", regex.REVERSE)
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


class Kind(NamedTuple):
    origin: str | None
    gender: str | None


@functools.cache
def listed_names() -> dict[Kind, list[str]]:
    table = yaml.safe_load(Path(__file__).with_name("first_names.yaml").read_bytes())
    return {Kind(origin, gender): table[origin][gender].split() for origin in table for gender in GENDERS}


@functools.cache
def known_names() -> dict[str, Kind]:
    providers = [importlib.import_module(f"faker.providers.person.{locale}").Provider for locale in FAKER_LOCALES]
    male, female = ({name for each in providers for name in getattr(each, f"first_names_{g}")} for g in GENDERS)
    common = {
        name: Kind(None, None if name in male & female else MALE if name in male else FEMALE) for name in male | female
    }
    return common | {name: kind for kind, names in listed_names().items() for name in names}


def names_in(texts: Sequence[str]) -> dict[str, Kind]:
    """In the order in which they come. A name that one place makes clear counts wherever it stands."""
    found = (match[0] for text in texts for match in CAPITALISED.finditer(text) if _is_name(match))
    return {name: known_names().get(name, Kind(None, None)) for name in found}


def stand_ins(kinds: dict[str, Kind], seed: str, *, for_audit: bool) -> dict[str, str]:
    """A different listed name of the given kind for each. An audit draws on other names than training does."""
    chosen: dict[str, str] = {}
    for name, kind in kinds.items():
        audited = listed_names()[kind][: 2 * AUDITED_NAMES : 2]
        pool = [each for each in listed_names()[kind] if (each in audited) == for_audit]
        offers = random.Random(f"{seed} {name} {kind}").sample(pool, len(pool))
        chosen[name] = next((each for each in offers if each not in kinds and each not in chosen.values()), name)
    return chosen


def renamed(text: str, names: dict[str, str]) -> Iterator[Replacement]:
    for match in CAPITALISED.finditer(text):
        if match[0] in names:
            context = Context(text, *match.span())
            # "May I" and "in May" stay, even beside somebody called May.
            is_word = context.before == "in" or context.after in word_set("i you we it the") or context.after.isdigit()
            if not (match[0] in AMBIGUOUS and is_word):
                yield Replacement(match.start(), match.end(), names[match[0]])


def _is_name(match: regex.Match[str]) -> bool:
    word, text, start = match[0], match.string, match.start()
    if (ends_phrase(word.lower()) and word not in AMBIGUOUS) or word.lower() in COUNTERPARTS.keys() - {"guy"}:
        return False
    if SAYS_NAME.match(text, 0, start):
        return word != "Dr"
    if word not in known_names() and word not in AMBIGUOUS:
        return False
    context = Context(text, *match.span())
    if HINTS_NAME.match(text, 0, start) and word != "Christian":
        return word not in AMBIGUOUS or context.after in ("", "and") or context.precedes_capital
    # A full name is most often a public figure's, of whom the text would then be false.
    is_part = context.precedes_capital or context.follows_capital or TITLE.match(text, 0, start)
    return not (is_part or word in AMBIGUOUS or context.before in BEFORE_NO_FIRST_NAME | {"in"})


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
