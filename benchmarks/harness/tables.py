"""Markdown tables of means and standard errors."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.harness.experiment import Results, column, mean_and_error
from benchmarks.tasks.task import Figures

# Follows a figure's name, for a peer's value at the one setting that does best on the test data.
IN_HINDSIGHT = ", best setting in hindsight"


def table(results: Results, columns: Mapping[str, tuple[str, str]], corner: str = "") -> str:
    """A row for each method, and a column for each heading's (block, figure)."""
    blocks = {block: results.runs(block) for block, _ in columns.values()}
    rows = [[corner, *columns], ["---"] * (1 + len(columns))]
    for method in dict.fromkeys(method for runs in blocks.values() for method in runs):
        cells = [_cell(blocks[block].get(method, {}), figure) for block, figure in columns.values()]
        rows += [[method, *cells]] if any(cells) else []
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def block_table(results: Results, block: str, figures: Sequence[str]) -> str:
    return table(results, {figure: (block, figure) for figure in figures}, corner=block)


def _cell(runs: Mapping[int, Figures], figure: str) -> str:
    values = column(runs, figure)
    if figure.endswith(IN_HINDSIGHT) and (settings := column(runs, "settings")):
        name = figure.removesuffix(IN_HINDSIGHT)
        values = max(([run[setting][name] for run in settings] for setting in settings[0]), key=statistics.fmean)
    if not values:
        return ""
    mean, error = mean_and_error(values)
    text = f"{mean:.3f} ± {error:.3f}" if len(values) > 1 else f"{mean:.3f} (1 seed)"
    return text.replace("-", "\N{MINUS SIGN}")
