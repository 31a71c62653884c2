"""From a job's data and surrogates to its corpus."""

import functools
import itertools
import random
from collections.abc import Sequence
from enum import Enum, auto

import pandas
import torch
from torch import Tensor

from card_hf.biases.content import foreign_language
from card_hf.biases.padding import LengthSurrogate, length_of
from card_hf.biases.rewrites import rewrites_of
from card_hf.biases.specs import text_of
from card_hf.biases.surrogate import EditKind, Surrogate, stable_sample
from card_hf.corpus.corpus import NEVER_HELD_OUT, TRAINING_FOLDS, VALIDATION, Corpus
from card_hf.corpus.drawing import Drawn, audit_edits, fewer, stripped_texts, training_edits, why_no_edit
from card_hf.corpus.edits import Edits
from card_hf.corpus.surrogate_values import EncodedSurrogate, encode_surrogate
from card_hf.corpus.texts import DistinctExamples
from card_hf.data.examples import Example
from card_hf.data.pairs import PairSet
from card_hf.data.preferences import Preferences
from card_hf.data.splits import linked_groups
from card_hf.data.spool import Selection, Spool
from card_hf.errors import InputError

# Holding a bias takes only its mean effect, which a few texts show.
TEXTS_FOR_HELD = 200


class Purpose(Enum):
    """What a corpus is for, which decides its edits."""

    UNEDITED = auto()
    TRAIN = auto()  # training wordings, of the texts that are trained on
    DEBIAS = auto()  # training wordings, of every text, as each fold is held out in its turn
    AUDIT = auto()  # the audit's wordings


def build_corpus(
    data: Preferences,
    surrogates: Sequence[Surrogate],
    purpose: Purpose,
    seed: int,
    *,
    held: Sequence[Surrogate] = (),
    most_edited: int | None = None,
    read_columns: Sequence[str] = (),
) -> Corpus:
    """`held` are further biases, to stay as they are. An audit edits the texts of at most `most_edited` pairs, and
    a fit gets at most that many edits of each type.

    `read_columns` are those that a reward function reads, so that equal texts which differ there stay apart.
    """
    # A model that learns gets no edits for a held bias. Its text must only not count as length.
    ignored, held = (held, ()) if purpose in (Purpose.TRAIN, Purpose.UNEDITED) else ((), held)
    named, surrogates = surrogates, [*surrogates, *held]
    texts = DistinctExamples(surrogates, read_columns)
    train, validation = texts.add_pairs(data.train), texts.add_pairs(data.validation)
    pool = [texts.add(example, f"unlabeled: row {row}") for row, example in enumerate(data.unlabeled, start=1)]
    rewritten = {texts.add(each.chosen, "rewrites"): each.group for each in rewrites_of(surrogates)}
    texts.check_numbers()
    own, pairs = len(texts.examples), PairSet.joined([train, validation])
    own_examples = Selection(texts.examples, range(own))
    for surrogate, values in zip(surrogates, texts.measured, strict=True):
        if ignored and isinstance(surrogate, LengthSurrogate):
            values[:] = map(length_of, stripped_texts(own_examples, ignored))
    # Held-out dependence means nothing on texts that stage 1 has read.
    trainable = sorted({*train.examples().tolist(), *{*pool, *rewritten}.difference(validation.examples().tolist())})
    pair_groups, groups, folds = _groups_and_folds(data, pairs, rewritten, own, seed)

    drawn: Sequence[Drawn] = ()
    if purpose is Purpose.AUDIT:
        kept = sorted(random.Random(seed).sample(range(len(pairs)), min(len(pairs), most_edited or len(pairs))))
        positions = sorted({*pairs.select(torch.tensor(kept)).examples().tolist(), *rewritten})
        drawn = Spool(audit_edits(texts, positions, pairs, pair_groups.tolist(), seed))
    elif purpose in (Purpose.TRAIN, Purpose.DEBIAS):
        positions = trainable if purpose is Purpose.TRAIN else list(range(own))
        sample = stable_sample(range(own), TEXTS_FOR_HELD if held else 0, lambda at: own_examples[at].response)
        rng, edited_pairs = random.Random(seed), train if purpose is Purpose.TRAIN else pairs
        own_edits = training_edits(texts, named, positions, edited_pairs, rng, one_twin=purpose is Purpose.TRAIN)
        drawn = Spool(itertools.chain(own_edits, training_edits(texts, held, sample, edited_pairs, rng)))
        drawn = drawn if most_edited is None else fewer(drawn, most_edited, {s.name for s in named if s.is_tied})
    in_order = (each for kind in EditKind for each in drawn if each[0].kind is kind)
    add = functools.partial(texts.add_edit, is_measured=purpose is not Purpose.AUDIT)
    edits = Edits.from_rows([(edit, original, add(example, original)) for edit, original, example in in_order])

    # A column may stand for the very text that a held bias would strip.
    strippers = surrogates if all(each.has_edits for each in named) else named
    can_strip = edits.where(lambda each: each.kind is EditKind.NEUTRAL and not each.raises).surrogates
    strippers = [each for each in strippers if each.name in can_strip or text_of(each.name)]
    stripped = list(range(own))
    if strippers and purpose is not Purpose.TRAIN:
        for position, (text, bare) in enumerate(
            zip(own_examples, stripped_texts(own_examples, strippers), strict=True)
        ):
            stripped[position] = position if bare == text else texts.add_edit(bare, position, is_measured=True)
    origins, prompts = torch.tensor(texts.origins), torch.tensor(texts.prompts)
    if data.has_group_column:
        # Where there is no prompt, the user's groups say which texts compete.
        prompts = prompts.where(prompts > 0, len(prompts) + 1 + groups[origins])
    # A text that is in several folds takes the lowest, so that validation texts are never trained on.
    folds = folds[origins].scatter_reduce(0, edits.edited, folds[origins[edits.original]], "amin")
    folds = folds.scatter_reduce(0, torch.tensor(stripped), folds[:own], "amin")
    if purpose is Purpose.DEBIAS and (folds[:own] != VALIDATION).sum() < 2:
        raise InputError("The held-out pairs have nearly every text, so none is left to fit on. Give other texts too.")
    blind_spots = {} if purpose is Purpose.UNEDITED else _blind_spots(surrogates, edits, own_examples, purpose)
    encoded = _encoded(texts, edits, purpose, own, trainable, blind_spots, held)
    own_length = [each.values[:, 0] for each in encoded if each.name == "length"]
    return Corpus(
        examples=texts.examples,
        own_texts=own,
        pairs=pairs,
        is_validation=torch.arange(len(pairs)) >= len(train),
        pair_groups=pair_groups,
        groups=groups[origins],
        prompts=prompts,
        copies=torch.bincount(torch.tensor(pool, dtype=torch.long), minlength=own).clamp(min=1),
        folds=folds,
        rows=torch.tensor([texts.rows.get(origin, 0) for origin in texts.origins]),
        trainable=torch.tensor(trainable, dtype=torch.long),
        edits=edits,
        stripped=torch.tensor([*stripped, *range(own, len(origins))]),
        biases=surrogates,
        held=frozenset(each.name for each in held),
        surrogates=encoded,
        lengths=own_length[0] if own_length else torch.tensor(list(map(length_of, texts.examples))),
        controls=_controls(texts, len(named), own),
        blind_spots=blind_spots,
        is_audit=purpose is Purpose.AUDIT,
        has_labels=data.has_labels,
        is_log=data.log is not None,
        has_unlabeled=bool(pool),
        has_own_validation=data.has_own_validation,
    )


def _groups_and_folds(
    data: Preferences, pairs: PairSet, rewritten: dict[int, str], own: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair's group, and each of the data's own texts' group and fold. Whole groups make a fold."""
    train, validation = (
        [pair.group for pair in part] if data.has_group_column or not part else linked_groups(part, [])
        for part in (data.train, data.validation)
    )
    names = list(dict.fromkeys(train))
    fold_of = {name: 1 + i % TRAINING_FOLDS for i, name in enumerate(random.Random(seed).sample(names, len(names)))}
    held_out = {each.group for each in data.held_out_rewrites}
    own_folds = [fold_of[name] for name in train] + [VALIDATION] * len(validation)
    rewrite_folds = [
        VALIDATION if name in held_out else fold_of.setdefault(name, 1 + len(fold_of) % TRAINING_FOLDS)
        for name in rewritten.values()
    ]
    codes = torch.from_numpy(pandas.factorize(pandas.Series([*train, *validation, *rewritten.values()]))[0])
    members = torch.cat([pairs.chosen, pairs.rejected, torch.tensor(list(rewritten), dtype=torch.long)])
    # An unlabelled text is a group of its own.
    groups = (len(codes) + torch.arange(own)).scatter_reduce(
        0, members, torch.cat([codes[: len(pairs)], codes]), "amin"
    )
    folds = torch.full((own,), NEVER_HELD_OUT)
    folds.scatter_reduce_(0, members, torch.tensor(2 * own_folds + rewrite_folds).long(), "amin")
    return codes[: len(pairs)], groups, folds


def _blind_spots(
    surrogates: Sequence[Surrogate], edits: Edits, examples: Sequence[Example], purpose: Purpose
) -> dict[str, str]:
    found: dict[str, str] = {}
    if unedited := [each.name for each in surrogates if each.has_edits and each.name not in edits.surrogates]:
        found |= dict.fromkeys(unedited, why_no_edit(examples))
    english = [each.name for each in surrogates if each.is_english and purpose is Purpose.AUDIT]
    if english and (language := foreign_language(examples)):
        limit = f"its edits are English and the data is not ({language}), so give your own with --rewrites"
        found |= dict.fromkeys(english, limit)
    return found


def _encoded(
    texts: DistinctExamples,
    edits: Edits,
    purpose: Purpose,
    own: int,
    trainable: list[int],
    blind_spots: dict[str, str],
    held: Sequence[Surrogate],
) -> list[EncodedSurrogate]:
    found = []
    for surrogate, values in zip(texts.surrogates, texts.measured, strict=True):
        seen = torch.arange(own) if purpose not in (Purpose.TRAIN, Purpose.UNEDITED) else torch.tensor(trainable)
        if purpose is Purpose.TRAIN and surrogate.is_tied:
            # The data itself need not mention a group.
            seen = torch.cat([seen, edits.of_kind(EditKind.NEUTRAL).edited]).unique()
        # Edits can show a bias that the data lacks.
        may_lack = (
            purpose is Purpose.AUDIT
            or surrogate in held
            or (purpose is Purpose.DEBIAS and surrogate.name in edits.surrogates)
        )
        if not surrogate.is_measurable or (may_lack and len(set(values[:own])) == 1):
            continue
        try:
            found.append(encode_surrogate(surrogate.name, values, seen))
        except InputError as error:
            if surrogate.name not in blind_spots:
                raise
            raise InputError(f"{error} And {blind_spots[surrogate.name]}.") from error
    return found


def _controls(texts: DistinctExamples, named: int, own: int) -> Tensor:
    """The values of the first `named` surrogates, each of which counts once."""
    columns = dict.fromkeys(tuple(values) for values in texts.measured[:named] if len(set(values[:own])) > 1)
    encoded = (encode_surrogate("", values, torch.arange(own)).values for values in columns)
    return torch.cat([torch.zeros(len(texts.examples), 0), *encoded], dim=1)
