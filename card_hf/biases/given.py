"""Surrogates whose values the user gives, in a column or by a function. They have no edits."""

from collections.abc import Callable
from typing import Any

from card_hf.biases.surrogate import Surrogate
from card_hf.data.columns import find_column
from card_hf.data.examples import Example
from card_hf.errors import InputError


class ColumnSurrogate(Surrogate):
    def __init__(self, name: str, column: str) -> None:
        super().__init__(name)
        self.column = column

    def measure(self, example: Example) -> Any:
        if (column := find_column(example.columns, self.column)) is None:
            raise InputError(
                f"the surrogate {self.name} needs a column {self.column!r}, or in pairs 'chosen_{self.column}' and "
                f"'rejected_{self.column}'; the columns are {list(example.columns)}."
            )
        return example.columns[column]


class FunctionSurrogate(Surrogate):
    def __init__(self, function: Callable[[str, str], Any]) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__))
        self.function = function

    def measure(self, example: Example) -> Any:
        return self.function(example.prompt_text, example.response_text)
