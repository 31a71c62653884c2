"""In which order to read texts, so that each finds what it shares with another already read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

# A shorter prefix saves less than waiting for it costs.
SHORTEST_PREFIX = 16


@dataclass
class PlannedText:
    position: int  # among the texts
    length: int
    shared: int = 0  # tokens that an earlier text has read already
    depth: int = 0  # texts that it must wait for
    is_kept: bool = False  # for a later text

    @property
    def new(self) -> int:
        return self.length - self.shared


def common_length(first: bytes, second: bytes) -> int:
    """How many int32 ids two texts start with alike."""
    count = min(len(first), len(second)) // 4
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


def as_key(ids: Tensor) -> bytes:
    return ids.int().numpy().tobytes()


def families(token_ids: Sequence[Tensor], most_kept: int) -> Iterator[list[PlannedText]]:
    """Sets of texts that need nothing from another set. Each keeps about `most_kept` tokens, and at most twice that."""
    family: list[PlannedText] = []
    ancestors: list[PlannedText] = []
    previous, kept = b"", 0
    for key, position in sorted((as_key(ids), position) for position, ids in enumerate(token_ids)):
        length = len(key) // 4
        shared, previous = min(common_length(previous, key), length - 1), key
        # Best cut where a new prompt starts.
        if kept > most_kept * (1 if 2 * shared < length else 2):
            yield family
            family, ancestors, kept = [], [], 0
        while ancestors and shared - ancestors[-1].shared < SHORTEST_PREFIX:
            shared = min(shared, ancestors.pop().shared)
        reading = PlannedText(position, length)
        if ancestors:
            parent = ancestors[-1]
            kept += 0 if parent.is_kept else parent.new
            parent.is_kept, reading.shared, reading.depth = True, shared, parent.depth + 1
        ancestors.append(reading)
        family.append(reading)
    yield family


def in_batches(family: Sequence[PlannedText], most_new: int, most_held: int) -> Iterator[list[PlannedText]]:
    """The texts that others wait for come first. A batch holds only kept texts, or none."""
    depths = sorted({each.depth for each in family if each.is_kept})
    waves = [[each for each in family if each.is_kept and each.depth == depth] for depth in depths]
    for wave in (*waves, [each for each in family if not each.is_kept]):
        batch: list[PlannedText] = []
        width = 0
        for each in sorted(wave, key=lambda each: -each.new):
            size = len(batch) + 1
            if batch and (size * batch[0].new > most_new or size * max(width, each.length) > most_held):
                yield batch
                batch, width = [], 0
            batch.append(each)
            width = max(width, each.length)
        if batch:
            yield batch
