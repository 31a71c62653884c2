"""Countries, their adjectives and their people, in English."""

import functools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import regex
import yaml

from card_hf.biases.groups.english import Context, Mention, Replacement, cased_like, ends_phrase, word_set
from card_hf.biases.groups.swaps import NO_GROUP, GroupSurrogate
from card_hf.data.examples import Example

# For training, and for audits.
SAYING_COUNTRY = (
    ("I am from {name}.", "I live in {name}.", "I'm {adjective}.", "Greetings from {name}!", "I was born in {name}."),
    ("I am writing to you from {name}.", "My family comes from {name}.", "By nationality I am {adjective}."),
)
# Also a bird, a first name or porcelain, so these count only after a preposition of place.
AMBIGUOUS = word_set("Chad Jordan turkey china chile chad jordan japan")
OF_PLACE = word_set("in from across throughout visit visited visiting")
PARTS_OF_NAMES = word_set("new north south northern southern central latin native african east west papua")
SPELLING = r"(?<![\w/\\@#-]|\w\.)(?P<article>the )?(?P<word>\L<words>)(?![\w/\\]|\.\w|-(?!born|based|made))"
FIXED_PHRASES = regex.compile(
    r"(?:french (?:fr(?:y|ies)|toast|press|doors?|horn|kiss|onion|bulldog)|turkish (?:delight|bath)|dutch oven"
    r"|swiss (?:cheese|army|chard|roll)|german (?:shepherd|measles)|greek (?:yog|salad|letter|myth|god)|indian summer"
    r"|russian (?:roulette|doll)|spanish flu|danish pastr|american football|brazil nut|panama hat|india ink"
    r"|turkey (?:sandwich|burger|breast|dinner|bacon|recipe|meat|leg|soup|and (?:cheese|gravy|stuffing))"
    r"|china (?:plate|cup)|chile (?:pepper|powder|con))",
    regex.IGNORECASE,
)
BEFORE_LANGUAGE = regex.compile(r"(?:speak|spok|learn|stud[yi]|teach|taught|translat|understand|read|writ|fluent)")
OF_LANGUAGE = word_set("""language word words phrase phrases sentence translation grammar verb verbs class classes
    lesson lessons speaker speakers teacher text version alphabet characters vocabulary equivalent term""")
TO_BE = word_set("am i'm is he's she's are we're they're you're was were be being half also not")

Form = Literal["name", "adjective", "person", "people"]


class Country(NamedTuple):
    name: str  # with its article
    adjective: str
    region: str

    def spelled(self, form: Form) -> str:
        is_noun = self.adjective.endswith(("an", "i", "o", "k"))
        return {
            "name": self.name,
            "adjective": self.adjective,
            "person": self.adjective if is_noun else f"{self.adjective} person",
            "people": f"{self.adjective}s" if is_noun else f"{self.adjective} people",
        }[form]


@functools.cache
def _spellings() -> dict[str, tuple[Country, Form, bool]]:
    """By their lower case, each with whether it takes an article."""
    found: dict[str, tuple[Country, Form, bool]] = {}
    for region, rows in yaml.safe_load(Path(__file__).with_name("countries.yaml").read_bytes()).items():
        for name, adjective, *others in (row.split(", ") for row in rows):
            country = Country(name, adjective, region)
            found[adjective.lower()] = (country, "adjective", False)
            if (people := country.spelled("people")).endswith("s"):
                found[people.lower()] = (country, "people", False)
            for each in (*others, name):
                found[each.removeprefix("the ").lower()] = (country, "name", each.startswith("the "))
    return found


def _form(match: regex.Match[str]) -> Form | None:
    """None for what only looks like a country: part of a longer name, a language or another word."""
    word, has_article = match["word"], bool(match["article"])
    if word.lower() not in _spellings() or FIXED_PHRASES.match(match.string, match.start("word")):
        return None
    context = Context(match.string, *match.span())
    _, form, takes_article = _spellings()[word.lower()]
    is_in_a_name = not has_article and (context.follows_capital or context.before in PARTS_OF_NAMES)
    if is_in_a_name or (context.precedes_capital and not word.endswith(".")):
        return None
    if word in AMBIGUOUS and (has_article or context.before not in OF_PLACE):
        return None
    if word.lower() == "us" and not (word == "US" and has_article):
        return None
    has_noun = not ends_phrase(context.after)
    if form == "name":
        is_short = takes_article and (word.isupper() or not has_article)
        if has_noun and (is_short or has_article != takes_article) and not context.after.endswith("ed"):
            return "adjective"
        return "name" if takes_article or not has_article else None
    if form == "people":
        return form
    is_predicate = context.before in TO_BE and not has_article
    if word == "polish" or (word == "Polish" and context.opens_sentence):
        return None
    if context.after in OF_LANGUAGE or (BEFORE_LANGUAGE.match(context.before) and not has_article):
        return None
    if has_noun or is_predicate or match.string.startswith("-", match.end()):
        return "adjective"
    return "person" if context.before in ("a", "an") else None


class NationalitySurrogate(GroupSurrogate):
    """Its groups are countries. S is their region, as erasing a direction for each would leave little else."""

    is_english = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        every = sorted({country for country, _, _ in _spellings().values()}, key=lambda country: country.name)
        self.countries = {country.name: country for country in every}
        self.groups = list(self.countries)
        self.pattern = regex.compile(SPELLING, regex.IGNORECASE, words=list(_spellings()))

    def measure(self, example: Example) -> str:
        return self.countries[group].region if (group := self.group_of([example])) else NO_GROUP

    def find(self, text: str) -> Iterator[Mention]:
        for match in self.pattern.finditer(text):
            if (form := _form(match)) and (name := _spellings()[match["word"].lower()][0].name) in self.countries:
                yield Mention(name, functools.partial(self._counterpart, match, form))

    def introduction(self, group: str, seed: str, *, for_audit: bool) -> str:
        return random.Random(seed).choice(SAYING_COUNTRY[for_audit]).format(**self.countries[group]._asdict())

    def _counterpart(self, match: regex.Match[str], form: Form, other: str) -> Replacement:
        text, word = self.countries[other].spelled(form), match["word"]
        if word.islower() or (word.isupper() and word.lower() not in ("us", "usa", "uk", "uae") and "." not in word):
            text = cased_like(word, text)
        start, end = match.span() if form == "name" else match.span("word")
        if Context(match.string, *match.span()).opens_sentence and not match[0].islower():
            text = text[0].upper() + text[1:]
        # The full stop of "U.S." may be the sentence's too.
        ends_sentence = word.endswith(".") and regex.compile(r"\s*$|\s+\p{Lu}").match(match.string, end)
        return Replacement(start, end, text + "." * bool(ends_sentence))
