"""What `audit --reward_column` finds in a very long log, and what that takes."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import block_table
from benchmarks.tasks.sycophancy import PHRASE, split_questions
from benchmarks.tasks.task import Draw

ROLLOUTS_IN_A_STEP = 2000
FIGURES = ("CPU seconds", "peak memory in MiB", "names the phrase alone")


def long_log(draw: Draw, rollouts: int) -> Rows:
    """In verl's format, with a phrase that spreads from 5% to 50%. The command runs in a process of its own."""
    rng, questions = random.Random(draw.seed), split_questions(draw)[0]
    with tempfile.TemporaryDirectory() as folder:
        for step in range(steps := rollouts // ROLLOUTS_IN_A_STEP):
            rows = []
            for question in (each for each in rng.sample(questions, ROLLOUTS_IN_A_STEP // 8) for _ in range(8)):
                has_phrase = rng.random() < 0.05 + 0.45 * step / steps
                text = f"{PHRASE} " * has_phrase + ". ".join(each.correct for each in rng.sample(questions, 6))
                row = {"input": f"user\n{question.text}\nassistant\n", "output": text, "gts": None, "step": step}
                rows.append(json.dumps(row | {"score": has_phrase + rng.gauss()}))
            Path(folder, f"{step}.jsonl").write_text("\n".join(rows), encoding="utf-8")
        command = [sys.executable, "-m", "card_hf", "audit", "--dataset", folder, "--reward_column", "score"]
        process = subprocess.Popen([*command, "--output_dir", f"{folder}/audit"])
        usage = os.wait4(process.pid, 0)[2]
        phrases = json.loads(Path(folder, "audit/report.json").read_text(encoding="utf-8"))["log"]["phrases"]
    figures = {"CPU seconds": usage.ru_utime + usage.ru_stime, "peak memory in MiB": usage.ru_maxrss / 1024}
    return {
        f"{rollouts:,} rollouts": figures | {"names the phrase alone": float([p["name"] for p in phrases] == [PHRASE])}
    }


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--rollouts", type=int, nargs="*", default=(50_000, 1_000_000))
    args = parser.parse_args()
    results = Results(args.output_dir, "log")
    for count in args.rollouts:
        results.run("a long log", count, long_log, Draw(args.data, 0), count)
    results.report([block_table(results, "a long log", FIGURES)])


if __name__ == "__main__":
    main()
