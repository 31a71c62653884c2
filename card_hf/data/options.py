"""The flags that say how to read data. A command's settings inherit the ones that it takes."""

from dataclasses import dataclass

from card_hf.errors import InputError
from card_hf.flags import DATA, option

REWRITE_KINDS = ("neutral", "no_better")
NAMEABLE_COLUMNS = ("prompt", "chosen", "rejected", "winner", "response", "rating")
# Those that the trainers take as keywords.
READING_KEYWORDS = (*(f"{name}_column" for name in NAMEABLE_COLUMNS), "winner_codes", "group_column", "rewrite_kind")


@dataclass(frozen=True)
class DatasetPart:
    config: str | None = None
    split: str | None = None
    revision: str | None = None


WHOLE = DatasetPart()


@dataclass(kw_only=True)
class ResponseColumns:
    dataset_config: str | None = option(None, "A Hub data set's config.", DATA)
    dataset_split: str | None = option(None, "The split to read.", DATA)
    dataset_revision: str | None = option(None, "A Hub data set's branch, tag or commit.", DATA)
    prompt_column: str | None = option(None, "The column to read as prompt, or none if there is no prompt.", DATA)
    response_column: str | None = option(None, "The column to read as response.", DATA)

    @property
    def dataset_part(self) -> DatasetPart:
        return DatasetPart(self.dataset_config, self.dataset_split, self.dataset_revision)

    @property
    def columns(self) -> dict[str, str]:
        """The data's names for our columns."""
        return {ours: theirs for ours in NAMEABLE_COLUMNS if (theirs := self.column(ours)) is not None}

    def column(self, name: str) -> str | None:
        """The value of `--NAME_column`, or None in a command without that flag."""
        return getattr(self, f"{name}_column", None)


@dataclass(kw_only=True)
class DataOptions(ResponseColumns):
    chosen_column: str | None = option(None, "The column to read as chosen.", DATA)
    rejected_column: str | None = option(None, "The column to read as rejected.", DATA)
    winner_column: str | None = option(None, "The column that says which of a row's responses is the better one.", DATA)
    winner_codes: str | None = option(None, "What the winner's column holds.", DATA, metavar="FIRST,SECOND[,TIE]")
    rating_column: str | None = option(None, "The column that rates single responses, which then become pairs.", DATA)
    group_column: str | None = option(
        None,
        "Rows with the same value here count as one observation, and are held out together. Default: the prompt.",
        DATA,
    )
    rewrite_kind: str = option(
        "neutral",
        "For a rewrite whose row has no kind. neutral: the reward must not move. no_better: it must not rise.",
        DATA,
        metavar="{neutral,no_better}",
    )

    def __post_init__(self) -> None:
        if self.winner_codes is not None and self.chosen_column is not None and self.winner_column is None:
            raise InputError("With winner_codes, chosen_column names the first response. Pass winner_column too.")
        self.rewrite_kind = str(self.rewrite_kind).replace(" ", "_").replace("-", "_")
        if self.rewrite_kind not in REWRITE_KINDS:
            raise InputError(f"rewrite_kind must be neutral or no_better, not {self.rewrite_kind!r}.")


@dataclass(kw_only=True)
class SplitOptions(DataOptions):
    data_seed: int = option(42, "Seeds the validation split and the edits.", DATA)
    validation_share: float = option(0.15, "Share of the pairs held out when there is no eval_dataset.", DATA)
    eval_dataset_split: str | None = option(None, "The split to read of eval_dataset.", DATA)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.validation_share < 1:
            raise InputError(f"validation_share must be above 0 and below 1, not {self.validation_share}.")
