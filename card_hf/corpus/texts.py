"""The distinct texts of a corpus, each with its value for every surrogate."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.surrogate_values import stray_text
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.data.pairs import PairSet
from card_hf.data.rows import folded, how_to_write
from card_hf.data.spool import Spool, digest
from card_hf.errors import InputError, error_context


class DistinctExamples:
    def __init__(self, surrogates: Sequence[Surrogate], read_columns: Sequence[str] = ()) -> None:
        self.surrogates, self._read_columns = surrogates, read_columns
        self.examples: Spool[Example] = Spool()
        self.measured: list[list[Any]] = [[] for _ in surrogates]
        self.origins: list[int] = []  # for each example, the position of the data's own text that it comes from
        self.prompts: list[int] = []  # for each example, the code of its prompt, or 0 without one
        self.rows: dict[int, int] = {}  # by position, for the texts of pairs
        self._positions: dict[bytes, int] = {}
        self._prompt_codes = {digest(b""): 0}
        self._first_seen: dict[str, str] = {}  # by a value that is text

    def add(self, example: Example, place: str) -> int:
        """The position of one of the data's own texts. `place` names its row in an error."""
        return self._position(example, self._values(example, place), len(self.examples))

    def add_edit(self, example: Example, original: int, *, is_measured: bool = False) -> int:
        """An audit has no use for an edited text's values, so by default it keeps its original's."""
        values = tuple(column[original] for column in self.measured)
        values = self._values(example, "an edited text") if is_measured else values
        return self._position(example, values, self.origins[original])

    def add_pairs(self, pairs: Sequence[Pair]) -> PairSet:
        chosen = [self.add(pair.chosen, f"row {pair.row_number}") for pair in pairs]
        rejected = [self.add(pair.rejected, f"row {pair.row_number}") for pair in pairs]
        for pair, better, worse in zip(pairs, chosen, rejected, strict=True):
            self.rows.setdefault(better, pair.row_number)
            self.rows.setdefault(worse, pair.rejected_row_number or pair.row_number)
        sides = torch.tensor([chosen, rejected], dtype=torch.long)
        return PairSet(sides[0], sides[1], torch.tensor([pair.margin for pair in pairs]))

    def check_numbers(self) -> None:
        for surrogate, values in zip(self.surrogates, self.measured, strict=True):
            if (position := stray_text(values)) is not None:
                value, columns = values[position], self.examples[position].columns
                ending = folded(surrogate.name.partition(":")[2])
                own = [name for name in columns if columns[name] == value and folded(name).endswith(ending)]
                column = repr(max(own, key=len)) if own else "it"
                raise InputError(
                    f"{self._first_seen.get(value, 'a row')}: the surrogate {surrogate.name} is a number elsewhere, "
                    f"but {column} holds {value!r:.40}. {how_to_write(value) or 'Fill it in, or delete the row.'}"
                )

    def _values(self, example: Example, place: str) -> tuple[Any, ...]:
        with error_context(place):
            values = tuple(measured(surrogate, example) for surrogate in self.surrogates)
        for value in (value for value in values if isinstance(value, str)):
            self._first_seen.setdefault(value, place)
        return values

    def _position(self, example: Example, values: tuple[Any, ...], origin: int) -> int:
        columns = [example.columns.get(name) for name in self._read_columns]
        key = digest(repr((example.prompt, example.response, values, columns)).encode())
        if key not in self._positions:
            self._positions[key] = len(self.examples)
            self.examples.append(example)
            self.origins.append(origin)
            prompt = digest(example.prompt_text.strip().encode(errors="surrogatepass"))
            self.prompts.append(self._prompt_codes.setdefault(prompt, len(self._prompt_codes)))
            for column, value in zip(self.measured, values, strict=True):
                column.append(value)
        return self._positions[key]


def measured(surrogate: Surrogate, example: Example) -> Any:
    value = surrogate.measure(example)
    # NumPy's and torch's scalars.
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        raise InputError(f"the surrogate {surrogate.name} has no value.")
    if not isinstance(value, str | int | float):
        raise InputError(f"the surrogate {surrogate.name} must be a number or a category, not {value!r:.60}.")
    return value
