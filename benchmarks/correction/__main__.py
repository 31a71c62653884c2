"""Corrections for simulated judges, for real judges' recorded verdicts, and for a small model under optimisation."""

from pathlib import Path

from benchmarks.correction import policies, recorded, simulated
from benchmarks.correction.presenting import TABLES
from benchmarks.harness.experiment import Results, flags
from benchmarks.tasks.task import Draw

# The fit was developed on the seeds before it.
FIRST_SEED = 10


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--recorded_seeds", type=int, default=8)
    parser.add_argument("--policy_seeds", type=int, default=1, help="Minutes for each seed on a CPU.")
    parser.add_argument("--policy_dir", type=Path, default=Path("outputs/reviewing-policy"))
    parser.add_argument("--grpo_steps", type=int, default=12)
    parser.set_defaults(seeds=4)
    args = parser.parse_args()
    results = Results(args.output_dir, "correction")
    results.run("time", 0, simulated.added_time, Draw(args.data, 0))
    for draw in (Draw(args.data, seed) for seed in range(FIRST_SEED, FIRST_SEED + args.seeds)):
        results.run("wordings", draw.seed, simulated.wordings, draw)
        for cell in simulated.TASTES:
            results.run(cell, draw.seed, simulated.length, draw, cell)
    for draw in (Draw(args.data, seed) for seed in range(FIRST_SEED, FIRST_SEED + args.recorded_seeds)):
        for subset, judge in recorded.CELLS:
            results.run(f"{subset}, {judge}", draw.seed, recorded.real_judge, draw, subset, judge)
    for draw in (Draw(args.data, seed) for seed in range(args.policy_seeds)):
        results.run("best-of-16", draw.seed, policies.best_of_n, draw)
        results.run("GRPO", draw.seed, policies.grpo, draw, args.policy_dir / str(draw.seed), args.grpo_steps)
    results.report([table(results) for table in TABLES.values()])


if __name__ == "__main__":
    main()
