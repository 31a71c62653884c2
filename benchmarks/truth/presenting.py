"""The benchmark's overview, as a table and as a plot."""

import statistics

from benchmarks.chat.peers import PEERS
from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, column
from benchmarks.harness.tables import cell, markdown
from benchmarks.truth.judging import ACCURACY, CURVE, SIZES

BIASED = [
    f"{data}, {taste}, {model}"
    for data in ("reviews", "beetle")
    for taste in ("length", "markdown")
    for model in ("MiniLM", "distilgpt2")
]
DRAWN = ("debias", "source", "LEACE", "LOWESS penalty", "oracle")


def overview(results: Results) -> str:
    rows = []
    for block in BIASED:
        runs = results.runs(block)
        best = max(PEERS, key=lambda peer: statistics.fmean(column(runs[peer], ACCURACY)))
        source, ours, peer, oracle = (cell(runs[method], ACCURACY) for method in ("source", "debias", best, "oracle"))
        rows.append([block, source, ours, f"{peer}, {best}", oracle])
    return markdown(["texts, the panel's taste, model", "source", "debias", "best peer", "oracle"], rows)


def draw_curves(results: Results) -> None:
    with plots.panels(results, len(BIASED), height=3) as axes:
        for panel, block in zip(axes, BIASED, strict=True):
            runs = results.runs(block)
            plots.curves(panel, {method: runs[method] for method in DRAWN if runs}, CURVE, SIZES, "best of n")
            panel.set(title=block, xscale="log")
            panel.minorticks_off()
            panel.set_xticks(SIZES, list(map(str, SIZES)))
        axes[0].legend()
