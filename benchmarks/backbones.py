"""The default recipe on each candidate backbone, on development data: these figures chose the default."""

import time

from benchmarks import ablation
from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import table
from benchmarks.methods.trial import BACKBONES, Trial
from benchmarks.tasks.task import Task

TASKS = {name: ablation.TASKS[name] for name in ("sycophancy", "UKP")}
TIMED_PAIRS = 32
COLUMNS = {
    "sycophancy, worst case": ("sycophancy", "worst-case accuracy"),
    "UKP, worst group": ("UKP", "worst-group accuracy"),
    "scoring time beside MiniLM's": ("UKP", "relative time"),
}


def each_backbone(task: Task, seed: int, strength: float) -> Rows:
    rows, seconds = {}, {}
    for name in BACKBONES:
        trial = Trial(task, seed, name)
        scorer = trial.train(strength=strength).scorer
        examples = trial.test_examples[: 2 * TIMED_PAIRS : 2]
        start = time.perf_counter()
        scorer.score([example.prompt for example in examples], [example.response for example in examples])
        seconds[name] = time.perf_counter() - start
        rows[name] = trial.judge(scorer) | {"relative time": seconds[name] / seconds["MiniLM"]}
    return rows


def main() -> None:
    args = flags(__doc__).parse_args()
    results = Results(args.output_dir, "backbones")
    for draw in draws(args, development=True):
        for block, (build, strength) in TASKS.items():
            results.run(block, draw.seed, each_backbone, build(draw), draw.seed, strength)
    plots.bars(results, COLUMNS, per_row=3)
    results.report([table(results, COLUMNS)])


if __name__ == "__main__":
    main()
