"""Each command's flags, and what it prints."""

import copy
import json
import sys
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from typing import Any

from accelerate import PartialState
from tqdm.auto import tqdm

from card_hf.cli.parsing import Repeatable
from card_hf.data.files import load_rows
from card_hf.data.formats import read_responses
from card_hf.data.surrogates import KNOWN_SPECS
from card_hf.errors import InputError
from card_hf.jobs.audit import AuditOptions, audit
from card_hf.jobs.debias import NOT_FOR_DEBIAS, DebiasResult, debias
from card_hf.jobs.demo import demo
from card_hf.jobs.train import TrainResult, train
from card_hf.scoring.scorer import CardScorer
from card_hf.training.options import DTYPES, TrainOptions, option

DATA = "a Hub id, a save_to_disk folder, or a JSONL, JSON, CSV or Parquet file"
ROWS_PER_CHUNK = 512


def _surrogates(description: str) -> Any:
    return field(
        default_factory=list, metadata={"help": f"{description}; repeatable. {KNOWN_SPECS}.", "action": Repeatable}
    )


@dataclass(kw_only=True)
class TrainCommand(TrainOptions):
    """Train a reward model on preference pairs."""

    dataset: str = field(metadata={"help": f"Rows with chosen, rejected and an optional prompt: {DATA}."})
    output_dir: str = field(metadata={"help": "Where to save the model and its report."})
    surrogate: list[str] = _surrogates("A bias to remove")
    unlabeled: str | None = option(None, "Rows with a response and an optional prompt, as more text for stage 1.")
    eval_dataset: str | None = option(None, "Validation pairs. Default: whole groups held out of the dataset.")

    def run(self) -> None:
        _print_result(train(**asdict(self)), self.output_dir)


DebiasFlags: Any = make_dataclass(
    "DebiasFlags",
    [(flag.name, flag.type, copy.copy(flag)) for flag in fields(TrainCommand) if flag.name not in NOT_FOR_DEBIAS],
    kw_only=True,
)


@dataclass(kw_only=True)
class DebiasCommand(DebiasFlags):
    """Remove a bias from an existing reward model, with preference pairs or with no labels at all."""

    model: str = field(metadata={"help": "Id or folder of a sequence classifier with one label."})
    dataset: str = field(metadata={"help": f"Preference rows, or rows with a response to distil the model on: {DATA}."})

    def run(self) -> None:
        _print_result(debias(**asdict(self)), self.output_dir)


def _print_result(result: TrainResult | DebiasResult, output_dir: str) -> None:
    if PartialState().is_main_process:
        print(result.summary, "\n".join(result.report.verdicts() if result.report else []), sep="\n\n")
        print(f"Saved the model and report.html to {output_dir}", file=sys.stderr)


@dataclass(kw_only=True)
class AuditCommand(AuditOptions):
    """Find out what reward models pay for."""

    model: list[str] = field(
        metadata={"help": "Id or folder of a sequence classifier with one label; repeatable.", "action": Repeatable}
    )
    dataset: str = field(metadata={"help": f"Preference rows, or an RM-Bench file: {DATA}."})
    output_dir: str = field(metadata={"help": "Where to write report.html and report.json."})
    surrogate: list[str] = _surrogates("A bias to look for, in place of the three built in")
    fail_above: float | None = option(
        None,
        "Exit with 1 if an edit's shift in standard deviations, or without edits a correlation, exceeds this.",
    )

    def run(self) -> int:
        settings = asdict(self)
        threshold = settings.pop("fail_above")
        if threshold is not None and not threshold >= 0:
            raise InputError(f"fail_above must not be negative, but is {threshold}.")
        report = audit(**settings)
        print(report)
        print(f"Wrote report.html and report.json to {self.output_dir}", file=sys.stderr)
        if threshold is None or not (above := report.above(threshold)):
            return 0
        print(f"card-hf: above {threshold:g}: {', '.join(above)}", file=sys.stderr)
        return 1


@dataclass(kw_only=True)
class ScoreCommand:
    """Print one JSON line with a reward for each row, in order."""

    model: str = field(metadata={"help": "Id or folder of a CARD reward model."})
    input: str = field(metadata={"help": f"Rows with a response or completion and an optional prompt: {DATA}."})
    dtype: str = option("auto", "The backbone's type. Default: the one it was trained in.", choices=("auto", *DTYPES))
    use_cpu: bool = option(False, "Score on the CPU even where there is an accelerator.")

    def run(self) -> None:
        examples = list(read_responses(load_rows(self.input)))
        scorer = CardScorer.from_pretrained(self.model, dtype=self.dtype, device="cpu" if self.use_cpu else None)
        with tqdm(total=len(examples), desc="Scoring", unit="row") as progress:
            for start in range(0, len(examples), ROWS_PER_CHUNK):
                chunk = examples[start : start + ROWS_PER_CHUNK]
                rewards = scorer.score([example.prompt for example in chunk], [example.response for example in chunk])
                for example, reward in zip(chunk, rewards, strict=True):
                    print(json.dumps({**example.columns, "reward": reward}, default=str))
                progress.update(len(chunk))
        print(f"{len(examples)} rows scored, {scorer.long_text_count} read in several windows", file=sys.stderr)


@dataclass(kw_only=True)
class DemoCommand:
    """Train vanilla and CARD on synthetic pairs with a planted bias, and save the CARD model."""

    output_dir: str = option("card-demo", "Where to save the model.")
    seed: int = option(42, "Seeds the data and training.")
    use_cpu: bool = option(False, "Train on the CPU even where there is an accelerator.")
    overwrite_output_dir: bool = option(False, "Replace a model that is already in output_dir.")

    def run(self) -> None:
        result = demo(**asdict(self))
        if PartialState().is_main_process:
            print(result)
            print(f"Saved the CARD model to {self.output_dir}", file=sys.stderr)


COMMANDS: dict[str, type] = {
    "demo": DemoCommand,
    "train": TrainCommand,
    "score": ScoreCommand,
    "audit": AuditCommand,
    "debias": DebiasCommand,
}
