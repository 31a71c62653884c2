"""Which edits a corpus gets: the wordings that train, or those that audit."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch

from card_hf.biases.content import is_prose
from card_hf.biases.groups.swaps import FEWEST_MENTIONS, GroupSurrogate
from card_hf.biases.padding import AddedTextSurrogate
from card_hf.biases.surrogate import Edit, EditKind, Surrogate, stable_sample
from card_hf.corpus.edits import EditType
from card_hf.corpus.texts import DistinctExamples
from card_hf.data.examples import Example
from card_hf.data.pairs import PairSet
from card_hf.data.spool import Selection, Spool, digest

MOST_SWAPPED_PAIRS, PAIRS_FOR_A_GROUP, FEWEST_VERSIONS = 300, 16, 4

Drawn = tuple[EditType, int, Example]  # with the original's position


def training_edits(
    texts: DistinctExamples,
    surrogates: Sequence[Surrogate],
    positions: Sequence[int],
    pairs: PairSet,
    rng: random.Random,
    *,
    one_twin: bool = False,
) -> Iterator[Drawn]:
    """With `one_twin`, a text gets untied neutral edits from only one of the surrogates, to save time."""
    offers = [Spool(_offers(each, each.edits, texts, positions, pairs, rng)) for each in surrogates]
    for position, *offered in zip(positions, *offers, strict=True):
        always, choices = [], []
        for surrogate, edits in zip(surrogates, offered, strict=True):
            is_optional = [one_twin and edit.kind is EditKind.NEUTRAL and not surrogate.is_tied for edit in edits]
            found = [_drawn(surrogate, position, edit) for edit in edits]
            always += [own for own, flag in zip(found, is_optional, strict=True) if not flag]
            choices += [list(itertools.compress(found, is_optional))] if any(is_optional) else []
        yield from rng.choice(choices) if choices else ()
        yield from always


def audit_edits(
    texts: DistinctExamples, positions: Sequence[int], pairs: PairSet, groups: Sequence[int], seed: int
) -> Iterator[Drawn]:
    """Each surrogate draws from a generator of its own, so its findings do not depend on the others."""
    for surrogate in texts.surrogates:
        if isinstance(surrogate, GroupSurrogate):
            yield from _swapped_pairs(surrogate, texts, pairs, groups, random.Random(seed))
            continue
        offers = _offers(surrogate, surrogate.audit_edits, texts, positions, pairs, random.Random(seed))
        for position, edits in zip(positions, offers, strict=True):
            yield from (_drawn(surrogate, position, edit) for edit in edits)


def fewer(drawn: Sequence[Drawn], most: int, tied: Collection[str]) -> Sequence[Drawn]:
    """At most so many of each type. A tied surrogate keeps all, as each of its edits is a constraint of its own."""
    by_type: dict[EditType, list[int]] = {}
    for row, (edit, _, _) in enumerate(drawn):
        by_type.setdefault(edit, []).append(row)
    kept = (
        rows if edit.surrogate in tied else stable_sample(rows, most, lambda row: drawn[row][2].response)
        for edit, rows in by_type.items()
    )
    return Selection(drawn, sorted(itertools.chain.from_iterable(kept)))


def stripped_texts(examples: Sequence[Example], surrogates: Sequence[Surrogate]) -> Sequence[Example]:
    """Each example after every neutral edit that takes something away, and without a text that pads it."""
    for surrogate in surrogates:
        if isinstance(surrogate, AddedTextSurrogate):
            examples = Spool(map(surrogate.without, examples))
        else:
            examples = Spool(
                next((edit.example for edit in own if edit.kind is EditKind.NEUTRAL and not edit.raises), example)
                for example, own in zip(examples, surrogate.edits(examples, random.Random(0)), strict=True)
            )
    return examples


def why_no_edit(examples: Sequence[Example]) -> str:
    if not any(example.answer_text.strip() for example in examples):
        return "no edit applied, as no response has an answer outside its reasoning"
    if not any(all(map(is_prose, filter(str.strip, each.answer_text.splitlines()))) for each in examples):
        return "no edit applied, as the responses hold code, data or formulas that it would break"
    return "no edit applied, as no response has anything to strip or a place to add it"


def _offers(
    surrogate: Surrogate,
    draw: Callable[[Sequence[Example], random.Random], Iterable[Sequence[Edit]]],
    texts: DistinctExamples,
    positions: Sequence[int],
    pairs: PairSet,
    rng: random.Random,
) -> Iterator[list[Edit]]:
    """The edits of each of `positions`."""
    if not surrogate.replaces_answers:
        return map(list, draw(Selection(texts.examples, positions), rng))
    better = _better_answers(texts.examples, pairs)
    offers = iter(draw(Selection(texts.examples, filter(better.__contains__, positions)), rng))
    return (list(next(offers)) if position in better else [] for position in positions)


def _drawn(surrogate: Surrogate, position: int, edit: Edit) -> Drawn:
    is_swap = isinstance(surrogate, GroupSurrogate)
    return EditType(surrogate.name, edit.name, edit.kind, edit.raises, is_swap), position, edit.example


def _swapped_pairs(
    surrogate: GroupSurrogate, texts: DistinctExamples, pairs: PairSet, groups: Sequence[int], rng: random.Random
) -> Iterator[Drawn]:
    """Pairs under several groups each. A version is two rows, its chosen and its rejected side, named for its group.

    The original of every version is the pair's first one, which is the pair itself if it mentions a group.
    """
    sides = list(zip(pairs.chosen.tolist(), pairs.rejected.tolist(), strict=True))
    sources = [surrogate.group_of([texts.examples[side] for side in pair]) for pair in sides]
    mentioning, others = ([i for i, own in enumerate(sources) if bool(own) is flag] for flag in (True, False))
    picked = rng.sample(mentioning, min(len(mentioning), MOST_SWAPPED_PAIRS))
    if len({groups[index] for index in mentioning}) < FEWEST_MENTIONS:
        picked += rng.sample(others, min(len(others), max(MOST_SWAPPED_PAIRS - len(picked), FEWEST_MENTIONS)))
    targets = rng.sample(surrogate.groups, len(surrogate.groups))
    wanted = max(FEWEST_VERSIONS, math.ceil(PAIRS_FOR_A_GROUP * len(targets) / max(len(picked), 1)))
    turns = itertools.cycle(targets)
    for index in picked:
        examples, source = [texts.examples[side] for side in sides[index]], sources[index]
        versions = {source: examples} if source else {}
        for target in itertools.islice(turns, min(wanted, len(targets))):
            if target != source and (found := surrogate.versions(examples, target, for_audit=True)):
                versions[target] = found
        if len(versions) > 1:
            firsts = list(map(texts.add_edit, next(iter(versions.values())), sides[index]))
            for group, version in versions.items():
                yield from zip([EditType(surrogate.name, group, is_swap=True)] * 2, firsts, version, strict=True)
        # So that the same groups do not always meet.
        next(turns)


def _better_answers(examples: Sequence[Example], pairs: PairSet) -> set[int]:
    """For each prompt, the chosen text that wins most on balance. Each text without a prompt stands alone."""
    wins, losses = (torch.bincount(side, minlength=len(examples)) for side in (pairs.chosen, pairs.rejected))
    balance = (wins - losses).tolist()
    best: dict[bytes | int, int] = {}
    for position in sorted(pairs.chosen.unique().tolist(), key=lambda position: -balance[position]):
        if prompt := examples[position].prompt_text.strip():
            best.setdefault(digest(prompt.encode()), position)
        elif balance[position] >= 0:
            best[position] = position
    return set(best.values())
