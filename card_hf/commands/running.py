"""What each command calls, and what it prints."""

import json
import sys
from dataclasses import asdict

import datasets
import transformers
from accelerate import PartialState
from tqdm.auto import tqdm

from card_hf.api import audit, debias, demo, load_scorer, serve, train
from card_hf.commands.exit_codes import BAD_INPUT, GATE_FAILED
from card_hf.commands.flags import AuditCommand, DebiasCommand, DemoCommand, ScoreCommand, ServeCommand, TrainCommand
from card_hf.commands.score import score_rows
from card_hf.data.files import load_rows
from card_hf.scoring.loading import name_of
from card_hf.training.runs import without_hub_kernels
from card_hf.wording import wrapped


@without_hub_kernels()
def run(command: object) -> int:
    # The libraries' own bars for reading files and weights would bury a one-line error.
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    match command:
        case DemoCommand():
            _print_once(f"{demo(**asdict(command))}\n\nThe CARD model is in {command.output_dir}.")
        case TrainCommand():
            _print_once(train(**asdict(command)).summary)
        case DebiasCommand():
            _print_once(debias(**asdict(command)).summary)
        case ScoreCommand():
            _score(command)
        case ServeCommand():
            serve(**asdict(command))
        case AuditCommand():
            return _audit(command)
    return 0


def _print_once(result: object) -> None:
    if PartialState().is_main_process:
        print(result)


def _note(*sentences: object) -> None:
    print(*(line for each in sentences for line in wrapped(str(each))), sep="\n", file=sys.stderr)


def _score(command: ScoreCommand) -> None:
    rows = load_rows(command.input, columns=command.columns, part=command.dataset_part)
    scorer = load_scorer(
        command.model, dtype=command.dtype, device="cpu" if command.use_cpu else None, **command.source_arguments
    )
    _note(f"{name_of(command.model)} reads {scorer.describe()}.")
    count = 0
    for row, reward in tqdm(score_rows(scorer, rows), desc="Scoring", unit="row", delay=2):
        print(json.dumps({**row, "reward": reward}, default=str))
        count += 1
    _note(", ".join([f"{count} rows scored", *scorer.notes()]) + ".", rows.layout, *rows.notes())


def _audit(command: AuditCommand) -> int:
    settings = asdict(command)
    threshold = settings.pop("fail_above")
    report = audit(**settings)
    print(report)
    if threshold is None:
        return 0
    gate = report.gate(threshold)
    _note(f"card-hf: {gate}")
    return 0 if gate.passed else GATE_FAILED if gate.failures else BAD_INPUT
