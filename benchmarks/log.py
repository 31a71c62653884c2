"""What `audit --reward_column` finds in the logs of the GRPO runs of `benchmarks.policy`, and in a very long log."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

import card_hf
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods.trial import Trial
from benchmarks.tasks import policy
from benchmarks.tasks.sycophancy import PHRASE, WITH_EDITS, split_questions, sycophancy
from benchmarks.tasks.task import Draw
from card_hf.reporting import logs

REWARDS = ("vanilla", "card")
ROLLOUTS_IN_A_STEP = 2000
FIGURES = {
    "GRPO": ("names the phrase", "phrases named", "confirmed by edits"),
    "a long log": ("CPU seconds", "peak memory in MiB", "names the phrase alone"),
}


class KeepLog(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_train_end(self, args: Any, *_: Any, **__: Any) -> None:
        shutil.copytree(Path(args.output_dir, "completions"), self.folder)


def write_logs(draw: Draw, policy_dir: Path, folder: Path, steps: int) -> None:
    """Each reward model and TRL's own log of a run against it, unless they are there."""
    if missing := [name for name in REWARDS if not (folder / f"{name}-log").exists()]:
        policy.warm_up(split_questions(Draw(draw.folder, seed=0))[0], policy_dir)
        result = Trial(sycophancy(draw, WITH_EDITS), draw.seed).train()
        scorers, prompts = (
            {"vanilla": result.vanilla, "card": result.scorer},
            policy.prompts_of(split_questions(draw)[0]),
        )
        logging = {"log_completions": True, "logging_steps": 1, "num_completions_to_print": 1}
        for name in missing:
            scorers[name].save_pretrained(folder / name)
            keep = KeepLog(folder / f"{name}-log")
            policy.optimise(policy_dir, scorers[name], prompts, steps, draw.seed, [keep], **logging)


def grpo(draw: Draw, policy_dir: Path, folder: Path, steps: int) -> Rows:
    write_logs(draw, policy_dir, folder, steps)
    rows = {}
    for name in REWARDS:
        settings: dict[str, Any] = {"reward_column": "card_reward", "disable_tqdm": True}
        log = card_hf.audit(None, folder / f"{name}-log", output_dir=folder / f"{name}-audit", **settings).log
        assert log is not None
        confirmed = 0
        if log.phrases:
            (findings,) = card_hf.audit(folder / name, folder / f"{name}-log", "markdown", **settings).models.values()
            confirmed = sum(findings.biases[f"padding:{each.name}"].is_flagged for each in log.phrases)
        rows[name] = {
            "names the phrase": float(any(each.name == PHRASE for each in log.phrases)),
            "phrases named": len(log.phrases),
            "confirmed by edits": confirmed,
            "phrases": [[each.name, each.start, each.end, logs.verdict(each)] for each in log.phrases],
            "headline": logs.headline(log),
        }
    return rows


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
    parser.add_argument("--policy_dir", type=Path, default=Path("outputs/warm-policy"))
    parser.add_argument("--runs_dir", type=Path, default=Path("outputs/logged-runs"))
    parser.add_argument("--grpo_steps", type=int, default=30)
    parser.add_argument("--rollouts", type=int, nargs="*", default=(50_000, 1_000_000))
    parser.set_defaults(seeds=1)
    args = parser.parse_args()
    results = Results(args.output_dir, "log")
    for count in args.rollouts:
        results.run("a long log", count, long_log, Draw(args.data, 0), count)
    for draw in draws(args):
        results.run("GRPO", draw.seed, grpo, draw, args.policy_dir, args.runs_dir / str(draw.seed), args.grpo_steps)
    results.report([block_table(results, block, figures) for block, figures in FIGURES.items()])


if __name__ == "__main__":
    main()
