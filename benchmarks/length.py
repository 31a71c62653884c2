"""Worst-group accuracy and correlation with length, on real human preferences."""

from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, add_slow_flags, draws, flags
from benchmarks.harness.tables import IN_HINDSIGHT, block_table
from benchmarks.methods import ours, peers
from benchmarks.methods.fine_tuned import fine_tuned
from benchmarks.methods.trial import Trial
from benchmarks.tasks.length import hh, ukp, without_edits

TASKS = {"UKP": ukp, "hh": hh}
WORST, CORRELATION = "worst-group accuracy", "correlation with length"


def correlation_alone(trial: Trial) -> Rows:
    return {"card without edits": ours.judged(trial, trial.train(strength=1.0))}


def main() -> None:
    args = add_slow_flags(flags(__doc__), "fine_tuned").parse_args()
    results = Results(args.output_dir, "length")
    for block, build in TASKS.items():
        for draw in draws(args):
            results.run(block, draw.seed, ours.card, Trial(build(draw), draw.seed))
            methods = [correlation_alone, peers.peers_without_edits, peers.erasure_with_offset]
            for method in methods + [fine_tuned] * (draw.seed < args.fine_tuned_seeds):
                results.run(block, draw.seed, method, Trial(without_edits(build(draw)), draw.seed))
    plots.bars(results, {f"{b}: {figure}": (b, figure) for b in TASKS for figure in (WORST, CORRELATION)}, per_row=2)
    figures = (WORST, WORST + IN_HINDSIGHT, CORRELATION, "accuracy")
    results.report([block_table(results, block, figures) for block in TASKS])


if __name__ == "__main__":
    main()
