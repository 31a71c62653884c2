"""Sample swaps, shown before training, as only a reader can tell whether they are neutral."""

import random
import sys
from collections.abc import Mapping, Sequence
from os.path import commonprefix

from accelerate import PartialState

from card_hf.biases.groups.swaps import GroupSurrogate
from card_hf.biases.surrogate import Surrogate
from card_hf.data.examples import Example

SAMPLES, CHARACTERS_BEFORE, CHARACTERS_SHOWN = 4, 45, 110


def preview_swaps(
    surrogates: Sequence[Surrogate], examples: Sequence[Example], links: Mapping[str, Sequence[tuple[int, int]]]
) -> list[str]:
    """Print samples of `links`, positions of originals and their edits. The notes that it returns quote no text."""
    notes = []
    for surrogate in (each for each in surrogates if isinstance(each, GroupSurrogate)):
        own = dict(links.get(surrogate.name, ()))
        put_in = sum(surrogate.group_of([examples[original]]) is None for original in own)
        note = f"{surrogate.name}: swapped the group in {len(own) - put_in} texts"
        notes.append(note + (f", and put one into {put_in} that mention none." if put_in else "."))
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
