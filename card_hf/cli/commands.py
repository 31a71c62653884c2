"""Each command's flags, and what it prints."""

import json
import sys
from dataclasses import asdict, dataclass, field

from accelerate import PartialState
from tqdm.auto import tqdm

from card_hf.cli.parsing import Repeatable
from card_hf.data.files import load_rows
from card_hf.data.formats import read_responses
from card_hf.data.surrogates import KNOWN_SPECS
from card_hf.jobs.demo import demo
from card_hf.jobs.train import train
from card_hf.scoring.scorer import CardScorer
from card_hf.training.options import DTYPES, TrainOptions, option

DATA = "a Hub id, a save_to_disk folder, or a JSONL, JSON, CSV or Parquet file"
ROWS_PER_CHUNK = 512


@dataclass(kw_only=True)
class TrainCommand(TrainOptions):
    """Train a reward model on preference pairs."""

    dataset: str = field(metadata={"help": f"Rows with chosen, rejected and an optional prompt: {DATA}."})
    output_dir: str = field(metadata={"help": "Where to save the model."})
    surrogate: list[str] = field(
        default_factory=list, metadata={"help": f"A bias to remove; repeatable. {KNOWN_SPECS}.", "action": Repeatable}
    )
    unlabeled: str | None = option(None, "Rows with a response and an optional prompt, as more text for stage 1.")
    eval_dataset: str | None = option(None, "Validation pairs. Default: whole groups held out of the dataset.")

    def run(self) -> None:
        result = train(**asdict(self))
        if PartialState().is_main_process:
            print(result.summary)
            print(f"Saved the model to {self.output_dir}", file=sys.stderr)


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


COMMANDS: dict[str, type] = {"demo": DemoCommand, "train": TrainCommand, "score": ScoreCommand}
