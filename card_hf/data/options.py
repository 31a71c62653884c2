"""The flags that say how to read data."""

from dataclasses import dataclass

from card_hf.errors import InputError
from card_hf.flags import option

REWRITE_KINDS = ("neutral", "no_better")
NAMEABLE_COLUMNS = ("prompt", "chosen", "rejected", "winner", "response", "rating")


@dataclass(frozen=True)
class DatasetPart:
    config: str | None = None
    split: str | None = None
    revision: str | None = None


WHOLE = DatasetPart()


@dataclass(kw_only=True)
class ColumnOptions:
    dataset_config: str | None = option(None, "A Hub data set's config.")
    dataset_split: str | None = option(None, "The split to read.")
    dataset_revision: str | None = option(None, "A Hub data set's branch, tag or commit.")
    prompt_column: str | None = option(None, "The column to read as prompt, or none if there is no prompt.")

    @property
    def dataset_part(self) -> DatasetPart:
        return DatasetPart(self.dataset_config, self.dataset_split, self.dataset_revision)

    @property
    def columns(self) -> dict[str, str]:
        """The data's names for our columns."""
        given = {name: getattr(self, f"{name}_column", None) for name in NAMEABLE_COLUMNS}
        return {ours: theirs for ours, theirs in given.items() if theirs is not None}


@dataclass(kw_only=True)
class PairColumns(ColumnOptions):
    chosen_column: str | None = option(None, "The column to read as chosen.")
    rejected_column: str | None = option(None, "The column to read as rejected.")
    winner_column: str | None = option(None, "The column that says which of a row's responses is the better one.")
    winner_codes: str | None = option(None, "What the winner's column holds.", metavar="FIRST,SECOND[,TIE]")
    rating_column: str | None = option(None, "The column that rates single responses, which then become pairs.")


@dataclass(kw_only=True)
class ResponseColumns(ColumnOptions):
    response_column: str | None = option(None, "The column to read as response.")


@dataclass(kw_only=True)
class RewriteOptions:
    rewrite_kind: str = option(
        "neutral",
        "What the reward owes a rewrite whose row has no kind. neutral: it must not move. no_better: it must not rise.",
        metavar="{neutral,no_better}",
    )

    def check_rewrite_kind(self) -> None:
        self.rewrite_kind = str(self.rewrite_kind).replace(" ", "_").replace("-", "_")
        if self.rewrite_kind not in REWRITE_KINDS:
            raise InputError(f"rewrite_kind must be neutral or no_better, not {self.rewrite_kind!r}.")
