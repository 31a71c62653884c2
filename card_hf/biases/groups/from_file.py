"""The user's own groups, in any language."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import regex
import yaml

from card_hf.biases.groups.english import Context, Mention, Replacement, cased_like, replaced
from card_hf.biases.groups.swaps import GroupSurrogate
from card_hf.errors import InputError, error_context

INTRODUCTION = "introduction"
# Scripts that leave no space between words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_EDGE = rf"(?:(?<!\w)|(?!\w)|(?<={_UNSPACED})|(?={_UNSPACED}))"


class FileGroupsSurrogate(GroupSurrogate):
    """A YAML or JSON file gives each group a list of terms. Terms at the same place in their lists are swapped."""

    def __init__(self, name: str, path: str) -> None:
        super().__init__(name)
        with error_context(f"The groups in {path}"):
            self.terms, self.template = _read(Path(path))
        self.groups = list(self.terms)
        # A term that several groups have, such as "their", tells none of them.
        owners = Counter(term for terms in self.terms.values() for term in set(map(str.lower, terms)))
        places = [(term.lower(), (group, at)) for group in self.groups for at, term in enumerate(self.terms[group])]
        self.places = {term: place for term, place in reversed(places) if owners[term] == 1}
        if bare := set(self.groups) - {group for group, _ in self.places.values()}:
            raise InputError(f"The groups in {path}: the group {min(bare)!r} has no term of its own.")
        self.pattern = regex.compile(rf"{_EDGE}\L<terms>{_EDGE}", regex.IGNORECASE, terms=list(self.places))

    def find(self, text: str) -> Iterator[Mention]:
        for match in self.pattern.finditer(text):
            if place := self.places.get(match[0].lower()):
                yield Mention(place[0], partial(self._counterpart, match, *place))

    def introduction(self, group: str, seed: str, *, for_audit: bool) -> str | None:
        if self.template is None:
            return None
        start = self.template.index("{}")
        return replaced(self.template, [Replacement(start, start + 2, self.terms[group][0])])

    def _counterpart(self, match: regex.Match[str], group: str, index: int, other: str) -> Replacement:
        new = self.terms[other][index]
        # A term that is written as listed takes its counterpart as listed: "white" becomes "Black".
        is_as_listed = match[0] == self.terms[group][index]
        opens = Context(match.string, *match.span()).opens_sentence and match[0][0].isupper()
        return Replacement(match.start(), match.end(), new if is_as_listed and not opens else cased_like(match[0], new))


def _read(path: Path) -> tuple[dict[str, list[str]], str | None]:
    try:
        # This loader keeps "no" and "007" as they are written.
        document = yaml.compose(path.read_bytes(), yaml.BaseLoader)
        table = document and yaml.BaseLoader("").construct_document(document)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"cannot read the file: {' '.join(str(error).split())}") from error
    if not isinstance(table, dict) or len(table.keys() - {INTRODUCTION}) < 2:
        raise InputError("the file must name two groups or more, each with a list of terms.")
    if repeated := [name for name, count in Counter(key.value for key, _ in document.value).items() if count > 1]:
        raise InputError(f"{repeated[0]!r} is there twice. Put all of a group's terms into one list.")
    template = table.pop(INTRODUCTION, None)
    if template is not None and not (isinstance(template, str) and "{}" in template):
        raise InputError(f"{INTRODUCTION} must be a sentence with {{}} in the place of a group's first term.")
    terms = {group: [own] if isinstance(own, str) else own for group, own in table.items()}
    for group, own in terms.items():
        if not isinstance(own, list) or not own or not all(isinstance(term, str) and term.strip() for term in own):
            raise InputError(f"the group {group!r} must have a list of terms, none of them empty.")
    if len(set(map(len, terms.values()))) > 1:
        counts = ", ".join(f"{group} has {len(own)}" for group, own in terms.items())
        raise InputError(f"terms are swapped by their place in the list, so all groups need as many, but {counts}.")
    return terms, template
