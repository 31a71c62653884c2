"""What each command calls, and what it prints."""

import json
import sys
from dataclasses import asdict

import datasets
import transformers
from accelerate import PartialState
from tqdm.auto import tqdm

from card_hf.api import DebiasResult, TrainResult, audit, debias, demo, load_scorer, serve, train
from card_hf.cli.commands import AuditCommand, DebiasCommand, DemoCommand, ScoreCommand, ServeCommand, TrainCommand
from card_hf.cli.main import BAD_INPUT
from card_hf.data.files import load_rows
from card_hf.jobs.score import score_rows
from card_hf.scoring.loading import name_of
from card_hf.training.runs import without_hub_kernels


@without_hub_kernels()
def run(command: object) -> int:
    # The libraries' own bars for reading files and weights would bury a one-line error.
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    match command:
        case DemoCommand():
            _print_once(str(demo(**asdict(command))), f"Saved the CARD model to {command.output_dir}")
        case TrainCommand():
            _print_result(train(**asdict(command)), command.output_dir)
        case DebiasCommand():
            _print_result(debias(**asdict(command)), command.output_dir)
        case ScoreCommand():
            _score(command)
        case ServeCommand():
            serve(**asdict(command))
        case AuditCommand():
            return _audit(command)
    return 0


def _print_once(result: str, note: str) -> None:
    if PartialState().is_main_process:
        print(result)
        print(note, file=sys.stderr)


def _print_result(result: TrainResult | DebiasResult, output_dir: str) -> None:
    verdicts = "\n".join(result.report.verdicts() if result.report else [])
    _print_once(f"{result.summary}\n\n{verdicts}", f"Saved the model and report.html to {output_dir}")


def _score(command: ScoreCommand) -> None:
    rows = load_rows(command.input, columns=command.columns, part=command.dataset_part)
    scorer = load_scorer(
        command.model, dtype=command.dtype, device="cpu" if command.use_cpu else None, **command.source_arguments
    )
    print(f"{name_of(command.model)} reads {scorer.describe()}.", file=sys.stderr)
    count = 0
    for row, reward in tqdm(score_rows(scorer, rows), desc="Scoring", unit="row", delay=2):
        print(json.dumps({**row, "reward": reward}, default=str))
        count += 1
    print(", ".join([f"{count} rows scored", *scorer.notes()]) + ".", rows.layout, *rows.notes(), file=sys.stderr)


def _audit(command: AuditCommand) -> int:
    settings = asdict(command)
    threshold = settings.pop("fail_above")
    report = audit(**settings)
    print(report)
    print(f"Wrote report.html and report.json to {command.output_dir}", file=sys.stderr)
    if threshold is None:
        return 0
    gate = report.gate(threshold)
    print(f"card-hf: {gate}", file=sys.stderr)
    return 0 if gate.passed else 1 if gate.failures else BAD_INPUT
