"""A setting with its help text, and the flags that name columns."""

from dataclasses import dataclass, field
from typing import Any

DTYPES = ("float32", "bfloat16", "float16")
NAMEABLE_COLUMNS = ("prompt", "chosen", "rejected", "response", "rating")


def option(default: Any, description: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": description, **metadata})


@dataclass(kw_only=True)
class ColumnOptions:
    prompt_column: str | None = option(None, "The column to read as prompt.")

    @property
    def columns(self) -> dict[str, str]:
        """The data's names for our columns."""
        given = {name: getattr(self, f"{name}_column", None) for name in NAMEABLE_COLUMNS}
        return {ours: theirs for ours, theirs in given.items() if theirs is not None}


@dataclass(kw_only=True)
class PairColumns(ColumnOptions):
    chosen_column: str | None = option(None, "The column to read as chosen.")
    rejected_column: str | None = option(None, "The column to read as rejected.")


@dataclass(kw_only=True)
class ResponseColumns(ColumnOptions):
    response_column: str | None = option(None, "The column to read as response.")
