"""Markdown tables of means and standard errors. A figure from a single run has no error."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.harness.experiment import Results, column, mean_and_error
from benchmarks.tasks.task import Figures

# Follows a figure's name, for a peer's value at the one setting that does best on the test data.
IN_HINDSIGHT = ", best setting in hindsight"


def table(
    results: Results, columns: Mapping[str, tuple[str, str]], corner: str = "", methods: Sequence[str] = ()
) -> str:
    """A row for each method, by default all, and a column for each heading's (block, figure)."""
    blocks = {block: results.runs(block) for block, _ in columns.values()}
    rows = []
    for method in methods or dict.fromkeys(method for runs in blocks.values() for method in runs):
        cells = [cell(blocks[block].get(method, {}), figure) for block, figure in columns.values()]
        rows += [[method, *cells]] if any(cells) else []
    return markdown([corner, *columns], rows)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def block_table(results: Results, block: str, figures: Sequence[str]) -> str:
    return table(results, {figure: (block, figure) for figure in figures}, corner=block)


def cell(runs: Mapping[int, Figures], figure: str) -> str:
    values = column(runs, figure)
    if figure.endswith(IN_HINDSIGHT) and (settings := column(runs, "settings")):
        name = figure.removesuffix(IN_HINDSIGHT)
        values = max(([run[setting][name] for run in settings] for setting in settings[0]), key=statistics.fmean)
    if not values:
        return ""
    mean, error = mean_and_error(values)
    digits = 3 if abs(mean) < 10 else 1 if mean % 1 else 0
    text = f"{mean:.{digits}f}" + (f" ± {error:.{digits}f}" if len(values) > 1 else "")
    return text.replace("-", "\N{MINUS SIGN}")
