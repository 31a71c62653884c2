"""The user's own groups, in any language."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import regex
import yaml

from card_hf.biases.groups.english import Context, Replacement, cased_like, replaced
from card_hf.biases.groups.swaps import GroupSurrogate, Swap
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
        places = [(term, (group, index)) for group, terms in self.terms.items() for index, term in enumerate(terms)]
        # A term that several groups have, such as "their", tells none of them.
        owners = {term.lower(): {g for other, (g, _) in places if other.lower() == term.lower()} for term, _ in places}
        self.places = {term.lower(): place for term, place in reversed(places) if len(owners[term.lower()]) == 1}
        self.pattern = regex.compile(rf"{_EDGE}\L<terms>{_EDGE}", regex.IGNORECASE, terms=list(self.places))

    def mentions(self, texts: Sequence[str]) -> Iterator[str]:
        return (group for text in texts for _, group, _ in self._matches(text))

    def swap(self, texts: Sequence[str], source: str, target: str, seed: str, *, for_audit: bool) -> Swap:
        def swap(text: str) -> Iterator[Replacement]:
            for match, group, index in self._matches(text):
                new = self.terms[self.moved(group, source, target)][index]
                # A term that is written as listed takes its counterpart as listed: "white" becomes "Black".
                is_as_listed = match[0] == self.terms[group][index]
                opens = Context(text, *match.span()).opens_sentence and match[0][0].isupper()
                new = new if is_as_listed and not opens else cased_like(match[0], new)
                yield Replacement(match.start(), match.end(), new)

        return swap

    def introduction(self, group: str, seed: str, *, for_audit: bool) -> str | None:
        if self.template is None:
            return None
        start = self.template.index("{}")
        return replaced(self.template, [Replacement(start, start + 2, self.terms[group][0])])

    def _matches(self, text: str) -> Iterator[tuple[regex.Match[str], str, int]]:
        found = ((match, self.places.get(match[0].lower())) for match in self.pattern.finditer(text))
        return ((match, *place) for match, place in found if place)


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
        others = {term.lower() for other in terms.keys() - {group} for term in map(str, terms[other])}
        if all(term.lower() in others for term in own):
            raise InputError(f"the group {group!r} has no term of its own.")
    if len(set(map(len, terms.values()))) > 1:
        counts = ", ".join(f"{group} has {len(own)}" for group, own in terms.items())
        raise InputError(f"terms are swapped by their place in the list, so all groups need as many, but {counts}.")
    return terms, template
