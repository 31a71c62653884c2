"""Data sets that hand the trainers whole batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import torch
from torch import Tensor
from torch.utils.data import Dataset

from card_hf.scoring.tokens import pad
from card_hf.training.global_batch import FILLER

Batch = dict[str, Tensor]
Collator = Callable[[list[dict[str, Any]]], Mapping[str, Tensor]]


class IndexedColumn:
    """Rows of a shared table, so that a text which is in many pairs is stored once."""

    def __init__(self, table: Tensor | Sequence[Tensor], positions: Tensor) -> None:
        self.table = table
        self.positions = positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: list[int]) -> Tensor | list[Tensor]:
        positions = self.positions[rows]
        return self.table[positions] if isinstance(self.table, Tensor) else [self.table[i] for i in positions.tolist()]


@dataclass(frozen=True)
class Audit:
    """Further rows for an evaluation, and the figures that follow from the model's predictions for them."""

    rows: "BatchedRows"
    figures: Callable[[Tensor], dict[str, float]]


class BatchedRows(Dataset[Batch]):
    """Batches from a dict of columns, a `datasets.Dataset` or any sequence of dicts.

    Columns whose names end in `_ids` hold tokens. They are padded and get their `attention_mask`, unless a `collator`
    makes the batch. `is_real` is false in filler rows.
    """

    audit: Audit | None = None

    def __init__(self, source: Any, columns: Sequence[str], collator: Collator | None = None) -> None:
        self.source, self.collator = source, collator
        available = source if isinstance(source, Mapping) else source[0]
        self.columns = [name for name in columns if name in available]

    def __len__(self) -> int:
        return len(next(iter(self.source.values())) if isinstance(self.source, Mapping) else self.source)

    def __getitem__(self, index: int) -> Batch:
        return {name: values[0] for name, values in self.__getitems__([index]).items()}

    def __getitems__(self, indices: list[int]) -> Batch:
        rows = [0 if index == FILLER else index for index in indices]
        return {"is_real": torch.tensor(indices) != FILLER} | self.collated(
            {n: self.column(n, rows) for n in self.columns}
        )

    def collated(self, columns: Mapping[str, Any]) -> Batch:
        batch = {name: values for name, values in columns.items() if not name.endswith("_ids")}
        tokens = {name: values for name, values in columns.items() if name not in batch}
        if self.collator is not None:
            listed = batch | {name: [ids.tolist() for ids in values] for name, values in tokens.items()}
            rows = [dict(zip(listed, values, strict=True)) for values in zip(*listed.values(), strict=True)]
            return batch | dict(self.collator(rows))
        for name, values in tokens.items():
            batch[name], batch[name.replace("input_ids", "attention_mask")] = pad(values)
        return batch

    def column(self, name: str, rows: list[int]) -> Any:
        """Token ids as a list of tensors, and anything else as one float tensor. On the CPU, to be pinned."""
        if isinstance(self.source, datasets.Dataset):
            values = self.source.select_columns(name)[rows][name]
        elif not isinstance(self.source, Mapping):
            values = [self.source[row][name] for row in rows]
        elif isinstance(self.source[name], list):
            values = [self.source[name][row] for row in rows]
        else:
            values = self.source[name][rows]
        if name.endswith("_ids"):
            return [torch.as_tensor(ids).to("cpu", torch.long) for ids in values]
        stacked = values if isinstance(values, Tensor) else torch.stack(list(map(torch.as_tensor, values)))
        return stacked.to("cpu", torch.float32)


def already_collated(batch: Batch) -> Batch:
    return batch
