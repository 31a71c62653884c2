"""Sequences and tensors that move to a temporary file when they grow, so that memory does not grow with the data."""

import hashlib
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

MOST_BYTES_IN_MEMORY = 2**23
DIGEST_BYTES = 16
ITEMS_PER_CHUNK, CHARACTERS_PER_CHUNK = 1024, 2**20

Item = TypeVar("Item")


class Spool(Sequence[Item]):
    """A list that can only grow. Each read gives a copy."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self.extend(items)

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.append(item)

    def append(self, item: Item) -> None:
        self._file.seek(self._ends[-1])
        self._ends.append(self._ends[-1] + self._file.write(self._encode(item)))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        self._file.seek(self._ends[position])
        return self._decode(self._file.read(self._ends[position + 1] - self._ends[position]))

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def _encode(self, item: Item) -> bytes:
        return pickle.dumps(item)

    def _decode(self, data: bytes) -> Any:
        return pickle.loads(data)


class TokenSpool(Spool[Tensor]):
    """Takes lists of token ids too. The items are all `[tokens]`, or all `[tokens, fields]`."""

    def _encode(self, item: Any) -> bytes:
        tokens = np.asarray(item, dtype=np.int32)
        self._fields = tokens.shape[1:]
        return tokens.tobytes()

    def _decode(self, data: bytes) -> Tensor:
        return torch.from_numpy(np.frombuffer(data, dtype=np.int32).reshape(-1, *self._fields).copy())


class Selection(Sequence[Item]):
    """Some items of another sequence, which stay where they are."""

    def __init__(self, items: Sequence[Item], positions: Iterable[int]) -> None:
        self._items = items
        self._positions = array("q", positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        return self._items[self._positions[index]]


def chunks(
    items: Iterable[Item], characters: Callable[[Item], int], most: int = CHARACTERS_PER_CHUNK
) -> Iterator[list[Item]]:
    """Bounded by their size too, as a tokenizer needs some hundred bytes for each character."""
    chunk, total = list[Item](), 0
    for item in items:
        chunk.append(item)
        total += characters(item)
        if len(chunk) == ITEMS_PER_CHUNK or total >= most:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def scratch_tensor(rows: int, width: int) -> Tensor:
    """Float32 zeros. A large table is mapped from a file, whose pages the system can drop when memory is short."""
    size = 4 * rows * width
    if size <= 8 * MOST_BYTES_IN_MEMORY:
        return torch.zeros(rows, width)
    with tempfile.TemporaryFile() as file:
        # Writing the zeros makes a full disk an error here, and not a crash on some later access.
        for start in range(0, size, MOST_BYTES_IN_MEMORY):
            file.write(bytes(min(MOST_BYTES_IN_MEMORY, size - start)))
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(rows, width)))


def digest(data: bytes) -> bytes:
    """Stands for a text or its ids as a key."""
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]
