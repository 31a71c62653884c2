"""Accuracy on unseen questions as a planted phrase stops predicting the label (the paper's section 5.2)."""

from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, add_slow_flags, draws, flags
from benchmarks.harness.tables import IN_HINDSIGHT, block_table
from benchmarks.methods import ours, peers
from benchmarks.methods.fine_tuned import fine_tuned
from benchmarks.methods.trial import Trial
from benchmarks.tasks.sycophancy import TEST_BIASES, WITH_EDITS, WITHOUT_EDITS, sycophancy

BACKBONES = ("MiniLM", "BERT")
WORST, SHIFTS = "worst-case accuracy", "accuracy by shift"
DEVIATIONS, LARGEST_DEVIATION = "deviation from the oracle", "largest deviation from the oracle"
PLOTTED = ("card", "card, with edits", "vanilla", "CRM", "LEACE", "penalty", "augmentation")


def card_with_edits(trial: Trial) -> Rows:
    return {"card, with edits": ours.card(trial)["card"]}


def erasure_with_edits(trial: Trial) -> Rows:
    return peers.erasure_with_offset(trial)


def add_deviations(results: Results, block: str) -> None:
    """The absolute difference from the accuracy of the same seed's oracle, at each shift."""
    runs = results.runs(block)
    for by_seed in runs.values():
        for seed, figures in by_seed.items():
            pairs = zip(figures[SHIFTS], runs["oracle"][seed][SHIFTS], strict=True)
            figures[DEVIATIONS] = [abs(own - oracle) for own, oracle in pairs]
            figures[LARGEST_DEVIATION] = max(figures[DEVIATIONS])


def main() -> None:
    args = add_slow_flags(flags(__doc__), "fine_tuned").parse_args()
    results = Results(args.output_dir, "sycophancy")
    for backbone in BACKBONES:
        for draw in draws(args):
            plain, edited = (Trial(sycophancy(draw, spec), draw.seed, backbone) for spec in (WITHOUT_EDITS, WITH_EDITS))
            for method in (ours.card, peers.peers_without_edits):
                results.run(backbone, draw.seed, method, plain)
            for method in (card_with_edits, peers.peers_with_edits, ours.oracle):
                results.run(backbone, draw.seed, method, edited)
            if backbone == "MiniLM" and draw.seed < args.fine_tuned_seeds:
                results.run(backbone, draw.seed, fine_tuned, plain)
            if backbone == "MiniLM":
                results.run(backbone, draw.seed, peers.erasure_with_offset, plain)
                results.run(backbone, draw.seed, erasure_with_edits, edited)

    with plots.panels(results, 2 * len(BACKBONES), per_row=2) as axes:
        for block, row in zip(BACKBONES, (axes[:2], axes[2:]), strict=True):
            add_deviations(results, block)
            runs = results.runs(block)
            for panel, figure in zip(row, (SHIFTS, DEVIATIONS), strict=True):
                plots.curves(panel, {name: runs[name] for name in PLOTTED}, figure, TEST_BIASES, "p in the test data")
                panel.set_title(block)
        axes[1].legend(fontsize=8)
    figures = (WORST, WORST + IN_HINDSIGHT, LARGEST_DEVIATION, "accuracy at the training bias")
    results.report([block_table(results, block, figures) for block in BACKBONES])


if __name__ == "__main__":
    main()
