"""A data set that hands a trainer whole batches, gathered from tables that hold each text once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import datasets
import torch
from torch import Tensor
from torch.utils.data import Dataset

from card_hf.scoring.batching import pad

Batch = dict[str, Tensor]
Table = Tensor | Sequence[Tensor]  # a vector, or the token ids, of each text
Collator = Callable[[list[dict[str, Any]]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Indexed:
    """A column whose rows are those of `table` at `positions`."""

    table: Table
    positions: Tensor

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Any) -> Tensor | list[Tensor]:
        positions = self.positions[rows]
        return self.table[positions] if isinstance(self.table, Tensor) else [self.table[i] for i in positions.tolist()]


@dataclass(frozen=True)
class Audit:
    """Further rows for an evaluation, and the figures that follow from the model's predictions for them."""

    rows: "Rows"
    figures: Callable[[Tensor], dict[str, float]]


@dataclass
class Rows(Dataset[Batch]):
    """Columns whose names end in `_ids` hold tokens. They are padded and get a mask, unless `collator` does that."""

    columns: dict[str, Any]
    collator: Collator | None = None
    audit: Audit | None = None

    @classmethod
    def of(cls, dataset: Any, names: Sequence[str], collator: Collator | None) -> "Rows":
        """The named columns of a dict of columns, a `datasets.Dataset` or a sequence of dicts."""
        if isinstance(dataset, Rows):
            return dataset
        by_column = isinstance(dataset, Mapping | datasets.Dataset)
        present = [name for name in names if name in first_row(dataset)]
        return cls({name: dataset[name] if by_column else [row[name] for row in dataset] for name in present}, collator)

    @property
    def column_names(self) -> list[str]:
        return list(self.columns)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitems__(self, rows: list[int]) -> Batch:
        return self.collated({name: self.column(name, rows) for name in self.columns})

    def column(self, name: str, rows: list[int]) -> Any:
        """Token ids as a list of tensors, and anything else as one float tensor. On the CPU, to be pinned."""
        column = self.columns[name]
        values = (
            [column[row] for row in rows]
            if isinstance(column, Sequence) and not isinstance(column, datasets.Column)
            else column[rows]
        )
        if name.endswith("_ids"):
            return [torch.as_tensor(ids).to("cpu", torch.long) for ids in values]
        stacked = values if isinstance(values, Tensor) else torch.stack(list(map(torch.as_tensor, values)))
        return stacked.to("cpu", torch.float32)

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


def already_collated(batch: Any) -> Any:
    return batch


def first_row(dataset: Any) -> Mapping[str, Any]:
    """It tells the columns. It is empty where it cannot be seen without reading a file or using the rows up."""
    if isinstance(dataset, Rows):
        return dataset.columns
    if dataset is None or isinstance(dataset, str | PathLike | Iterator | datasets.DatasetDict):
        return {}
    if isinstance(dataset, Mapping):
        return dataset
    is_rows = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    row: Any = next(iter(dataset), {}) if is_rows else {}
    return row if isinstance(row, Mapping) else {}


def holds_several(dataset: Any) -> bool:
    """A dict holds either columns or, as `Trainer` allows for evaluation, several named data sets."""
    return isinstance(dataset, Mapping) and all(
        isinstance(part, str | PathLike) or first_row(part) for part in dataset.values()
    )
