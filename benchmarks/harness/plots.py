"""One panel for each block, with standard errors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness.experiment import Results, column, mean_and_error
from benchmarks.tasks.task import Figures

OURS, OTHERS = "#d1495b", "#8d99ae"


@contextmanager
def panels(results: Results, count: int, *, per_row: int = 4, height: float = 3.4) -> Iterator[list[Axes]]:
    """Axes to draw on. The plot is saved beside the results."""
    columns, rows = min(count, per_row), -(-count // per_row)
    figure = Figure(figsize=(4.4 * columns, height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    yield axes
    figure.savefig(results.path.with_suffix(".png"), dpi=90)


def bars(results: Results, columns: Mapping[str, tuple[str, str]], per_row: int = 4) -> None:
    """A panel for each heading's (block, figure), and a mark for each method."""
    with panels(results, len(columns), per_row=per_row, height=2.8) as axes:
        for panel, (heading, (block, figure)) in zip(axes, columns.items(), strict=True):
            for method, runs in results.runs(block).items():
                if values := column(runs, figure):
                    mean, error = mean_and_error(values)
                    panel.errorbar([mean], [method], xerr=error, fmt="o", color=OURS if method == "card" else OTHERS)
            panel.set_title(heading, fontsize=10)
            panel.invert_yaxis()
            panel.grid(axis="y", alpha=0.3)


def curves(
    panel: Axes, methods: Mapping[str, Mapping[int, Figures]], figure: str, steps: Sequence[float], label: str
) -> None:
    """A line for each method, whose `figure` is a list with one value for each of `steps`."""
    for method, runs in methods.items():
        mean, error = np.array([mean_and_error(values) for values in zip(*column(runs, figure), strict=True)]).T
        (line,) = panel.plot(steps, mean, label=method, linewidth=2.5 if method.startswith(("card", "debias")) else 1.2)
        panel.fill_between(steps, mean - error, mean + error, color=line.get_color(), alpha=0.15, linewidth=0)
    panel.set(xlabel=label, ylabel=figure)
