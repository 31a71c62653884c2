"""Accuracy and Bias@C as a concept stops predicting the label, and rewards on z_c, z_s or both (sections 5.3, 5.4)."""

from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, add_slow_flags, draws, flags
from benchmarks.harness.tables import IN_HINDSIGHT, block_table
from benchmarks.methods import ours, peers
from benchmarks.methods.fine_tuned import fine_tuned
from benchmarks.methods.trial import Trial
from benchmarks.tasks.concept import TEST_BIASES, concept

BLOCKS = {
    f"{backbone}, {'with' if with_pool else 'without'} the pool": (backbone, with_pool)
    for backbone in ("MiniLM", "BERT")
    for with_pool in (True, False)
}
WORST = "worst-case accuracy"
PLOTTED = ("card", "vanilla", "CRM", "LEACE", "ODIN", "oracle")


def card_and_other_latents(trial: Trial) -> Rows:
    result = trial.train()
    rows = {"card": ours.judged(trial, result)} | ours.other_latents(trial, result, "card, ")
    return rows | {"vanilla": trial.judge(result.vanilla)}


def main() -> None:
    args = add_slow_flags(flags(__doc__), "fine_tuned").parse_args()
    results = Results(args.output_dir, "concept")
    for block, (backbone, with_pool) in BLOCKS.items():
        for draw in draws(args):
            trial = Trial(concept(draw, with_pool=with_pool), draw.seed, backbone)
            methods = [card_and_other_latents, peers.peers_without_edits, ours.oracle]
            if not with_pool:
                methods = [ours.card, peers.peers_without_edits] if backbone == "MiniLM" else [ours.card]
            if (backbone, with_pool) == ("MiniLM", False) and draw.seed < args.fine_tuned_seeds:
                methods.append(fine_tuned)
            if backbone == "MiniLM":
                methods.append(peers.erasure_with_offset)
            for method in methods:
                results.run(block, draw.seed, method, trial)

    with plots.panels(results, len(BLOCKS), per_row=2) as axes:
        for block, panel in zip(BLOCKS, axes, strict=True):
            runs = {name: by_seed for name, by_seed in results.runs(block).items() if name in PLOTTED}
            plots.curves(panel, runs, "accuracy by shift", TEST_BIASES, "p in the test data")
            panel.set(title=block, ylim=(0, 1))
        axes[0].legend(fontsize=8)
    results.report([block_table(results, block, (WORST, WORST + IN_HINDSIGHT, "mean Bias@C")) for block in BLOCKS])


if __name__ == "__main__":
    main()
