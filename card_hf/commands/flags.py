"""Each command's flags."""

import copy
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any

from card_hf.biases.specs import KNOWN_SPECS, parse_surrogates
from card_hf.commands.audit.settings import AuditOptions, check_threshold
from card_hf.commands.debias.settings import NOT_FOR_DEBIAS, DebiasOptions
from card_hf.commands.serve.settings import ServeOptions
from card_hf.commands.train.settings import TrainOptions
from card_hf.data.options import ResponseColumns
from card_hf.flags import DEFAULT_DTYPE, DTYPES, option
from card_hf.scoring.options import ScoringOptions

DATA = "a Hub id, a save_to_disk folder, or a JSONL, JSON, CSV or Parquet file"
MODEL = "Id or folder of a reward model or an adapter, a reward function as file.py:name"
REWRITES = "A bias shown by example: rows with a prompt, a response and a rewrite of it."


def _surrogates(description: str) -> Any:
    return field(
        default_factory=list, metadata={"help": f"{description}; repeatable. {KNOWN_SPECS}.", "action": "extend"}
    )


@dataclass(kw_only=True)
class TrainCommand(TrainOptions):
    """Train a reward model on preference pairs."""

    dataset: str = field(metadata={"help": f"Rows with chosen, rejected and an optional prompt: {DATA}."})
    output_dir: str = field(metadata={"help": "Where to save the model and its report."})
    surrogate: list[str] = _surrogates("A bias to remove")
    unlabeled: str | None = option(None, "Rows with a response and an optional prompt, as more text to fit on.")
    eval_dataset: str | None = option(None, "Validation pairs. Default: whole groups held out of the dataset.")
    rewrites: str | None = option(None, f"{REWRITES} Some are held out for the verdict.")

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_surrogates(self.surrogate)


_DEBIAS_FLAGS = {flag.name: flag for flag in (*fields(TrainCommand), *fields(DebiasOptions))}
DebiasFlags: Any = make_dataclass(
    "DebiasFlags",
    [(name, flag.type, copy.copy(flag)) for name, flag in _DEBIAS_FLAGS.items() if name not in NOT_FOR_DEBIAS],
    kw_only=True,
)


@dataclass(kw_only=True)
class DebiasCommand(DebiasFlags):
    """Remove a bias from an existing reward model, with preference pairs or with no labels at all."""

    model: str = field(metadata={"help": "Id or folder of a reward model or an adapter."})
    dataset: str = field(metadata={"help": f"Preference rows, or rows with a response and no label: {DATA}."})

    def __post_init__(self) -> None:
        DebiasOptions(
            **{flag.name: getattr(self, flag.name) for flag in fields(DebiasOptions) if flag.name not in NOT_FOR_DEBIAS}
        )
        parse_surrogates(self.surrogate)


@dataclass(kw_only=True)
class AuditCommand(AuditOptions):
    """Find out what reward models pay for."""

    model: list[str] = field(
        default_factory=list,
        metadata={
            "help": f"{MODEL}, or a server's URL; repeatable.",
            "action": "extend",
        },
    )
    dataset: str = field(
        metadata={"help": f"Preference rows, single responses, a run's log or an RM-Bench file: {DATA}."}
    )
    output_dir: str = field(metadata={"help": "Where to write report.html and report.json."})
    surrogate: list[str] = _surrogates("A bias to look for, in place of length, markdown, sycophancy and worthless")
    rewrites: str | None = option(None, REWRITES)
    fail_above: float | None = option(
        None,
        "Exit with 1 if an edit's shift in standard deviations, or without edits a correlation, is clearly above this, "
        "and with 2 if the data is too small to tell.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_surrogates(self.surrogate)
        check_threshold(self.fail_above or 0.0)


@dataclass(kw_only=True)
class ScoreCommand(ScoringOptions, ResponseColumns):
    """Print one JSON line with a reward for each row, in order."""

    model: str = field(metadata={"help": f"{MODEL}, or a server's URL."})
    input: str = field(metadata={"help": f"Rows with a response or completion and an optional prompt: {DATA}."})
    dtype: str | None = option(None, f"The backbone's type. {DEFAULT_DTYPE}", choices=("auto", *DTYPES))
    use_cpu: bool = option(False, "Score on the CPU even where there is an accelerator.")


@dataclass(kw_only=True)
class ServeCommand(ServeOptions):
    """Serve rewards over HTTP, to OpenRLHF, verl and TRL."""

    model: str = field(metadata={"help": f"{MODEL}."})


@dataclass(kw_only=True)
class DemoCommand:
    """Train vanilla and CARD on synthetic pairs with a planted bias, and save the CARD model."""

    output_dir: str = option("card-demo", "Where to save the model.")
    seed: int = option(42, "Seeds the data and training.")
    use_cpu: bool = option(False, "Train on the CPU even where there is an accelerator.")
    overwrite_output_dir: bool = option(False, "Replace a model that is already in output_dir.")


COMMANDS: dict[str, type] = {
    "demo": DemoCommand,
    "train": TrainCommand,
    "score": ScoreCommand,
    "audit": AuditCommand,
    "debias": DebiasCommand,
    "serve": ServeCommand,
}
