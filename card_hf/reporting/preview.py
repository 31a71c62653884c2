"""Sample swaps, shown before training, as only a reader can tell whether they are neutral."""

import random
import sys
from os.path import commonprefix

from accelerate import PartialState

from card_hf.biases.groups.swaps import GroupSurrogate
from card_hf.corpus.corpus import Corpus

SAMPLES, CHARACTERS_BEFORE, CHARACTERS_SHOWN = 4, 45, 110


def preview_swaps(corpus: Corpus) -> list[str]:
    """Print a few swaps of each surrogate. The notes that it returns quote no text."""
    notes, examples = [], corpus.examples
    for surrogate in (each for each in corpus.biases if isinstance(each, GroupSurrogate)):
        if not (swaps := corpus.edits.of(surrogate.name)):
            continue
        own = dict(zip(swaps.original.tolist(), swaps.edited.tolist(), strict=True))
        introduced = sum(surrogate.group_of([examples[original]]) is None for original in own)
        note = f"{surrogate.name}: swapped the group in {len(own) - introduced} texts"
        notes.append(note + (f", and put one into {introduced} that mention none." if introduced else "."))
        lines = [f"{notes[-1]} Stop if swaps like these change what a good answer is:"]
        for original, edited in random.Random(0).sample(sorted(own.items()), min(len(own), SAMPLES)):
            texts = [
                f"{each.prompt_text} {each.response_text}".strip() for each in (examples[original], examples[edited])
            ]
            start = max(len(commonprefix(texts)) - CHARACTERS_BEFORE, 0)  # noqa: RUF071
            lines += [
                f"  {mark} {text[start : start + CHARACTERS_SHOWN]!r}" for mark, text in zip("-+", texts, strict=True)
            ]
        if PartialState().is_main_process:
            print(*lines, sep="\n", file=sys.stderr)
    return notes
