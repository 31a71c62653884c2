"""The benchmark's overview, as a table and as a plot."""

import statistics

from benchmarks.chat.peers import PEERS
from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, column
from benchmarks.harness.tables import cell, markdown
from benchmarks.truth.judging import ACCURACY, CURVE, SIZES
from benchmarks.truth.runs import AUGMENTED

BIASED = [
    f"{data}, {taste}, {model}"
    for data in ("reviews", "beetle")
    for taste in ("length", "markdown")
    for model in ("MiniLM", "distilgpt2")
]
DRAWN = ("debias", "source", "LEACE", "LOWESS penalty", AUGMENTED, "oracle")


def overview(results: Results) -> str:
    rows = []
    for block in BIASED:
        runs = results.runs(block)
        best = max(PEERS, key=lambda peer: statistics.fmean(column(runs[peer], ACCURACY)))
        methods = ("source", "debias", best, AUGMENTED, "oracle")
        source, ours, peer, *trained = (cell(runs[method], ACCURACY) for method in methods)
        rows.append([block, source, ours, f"{peer}, {best}", *trained])
    headings = ["texts, the panel's taste, model", "source", "debias", "best peer without training", AUGMENTED]
    return markdown([*headings, "oracle"], rows)


def draw_curves(results: Results) -> None:
    with plots.panels(results, len(BIASED), height=3) as axes:
        for panel, block in zip(axes, BIASED, strict=True):
            runs = results.runs(block)
            plots.curves(panel, {method: runs[method] for method in DRAWN if method in runs}, CURVE, SIZES, "best of n")
            panel.set(title=block, xscale="log")
            panel.minorticks_off()
            panel.set_xticks(SIZES, list(map(str, SIZES)))
        axes[0].legend(fontsize="small")
