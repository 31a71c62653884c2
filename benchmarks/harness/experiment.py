"""An experiment's flags, and its results, which are kept on disk so that a second run resumes."""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.tasks.task import Draw, Figures

Rows = dict[str, Figures]  # by method


def flags(description: str | None, *, reads_data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if reads_data:
        parser.add_argument("data", type=Path, help="Folder with the files that docs/benchmarks.md lists.")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/benchmarks"))
    return parser


def add_slow_flags(parser: argparse.ArgumentParser, *methods: str) -> argparse.ArgumentParser:
    for method in methods:
        parser.add_argument(f"--{method}_seeds", type=int, default=1, help="Minutes for each seed on a CPU.")
    return parser


def draws(args: argparse.Namespace, *, development: bool = False) -> list[Draw]:
    return [Draw(args.data, seed, development) for seed in range(args.seeds)]


class Results:
    """Figures by block (a task on a backbone), method and seed. Delete the JSON file to start afresh."""

    def __init__(self, output_dir: Path, name: str) -> None:
        output_dir.mkdir(parents=True, exist_ok=True)
        self.path = output_dir / f"{name}.json"
        self.records: list[dict[str, Any]] = json.loads(self.path.read_text()) if self.path.exists() else []

    def run(self, block: str, seed: int, function: Callable[..., Rows], *arguments: Any) -> None:
        """Keep what `function(*arguments)` returns, unless an earlier run did."""
        key = {"block": block, "seed": seed, "step": function.__name__}
        if any(key.items() <= record.items() for record in self.records):
            return
        start = time.perf_counter()
        self.records.append(key | {"rows": function(*arguments), "seconds": round(time.perf_counter() - start)})
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self.records))
        partial.replace(self.path)
        print(f"{block}, seed {seed}, {function.__name__}: {self.records[-1]['seconds']} s", file=sys.stderr)

    def runs(self, block: str) -> dict[str, dict[int, Figures]]:
        """By method and seed."""
        runs: dict[str, dict[int, Figures]] = {}
        for record in self.records:
            for method, figures in record["rows"].items() if record["block"] == block else ():
                runs.setdefault(method, {})[record["seed"]] = figures
        return runs

    def report(self, tables: Sequence[str]) -> None:
        text = "\n\n".join(tables)
        self.path.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
        print(text)


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The standard error of a single value is NaN."""
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return statistics.fmean(values), error


def column(runs: Mapping[int, Figures], figure: str) -> list[Any]:
    return [figures[figure] for figures in runs.values() if figure in figures]
