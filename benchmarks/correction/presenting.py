"""The tables, by their names in the docs."""

from collections.abc import Callable, Iterable, Mapping

from benchmarks.correction.recorded import CELLS
from benchmarks.correction.simulated import TASTES
from benchmarks.harness.experiment import Results
from benchmarks.harness.tables import block_table, cell, markdown, table


def by_judge(results: Results, blocks: Iterable[str], columns: Mapping[str, tuple[str, str]]) -> str:
    """A row for each block, and a column for each heading's (method, figure)."""
    rows = [[name, *(cell(results.runs(name).get(m, {}), figure) for m, figure in columns.values())] for name in blocks]
    return markdown(["judge", *columns], rows)


LENGTH = {name: (name, "accuracy") for name in ("bare", "corrected", "best penalty in hindsight")}
RECORDED = {
    "bare": ("bare", "accuracy"),
    "our gain": ("corrected", "gain"),
    "of that, from ties": ("corrected", "from ties"),
    "cje-eval's gain": ("cje-eval", "gain"),
    "from ties": ("cje-eval", "from ties"),
    "cje-eval's gain, given ratings": ("cje-eval, with the experts' ratings", "gain"),
}
POLICIES = {
    f"{block}: change in {figure}": (block, f"change in {figure}")
    for block in ("best-of-16", "GRPO")
    for figure in ("phrase rate", "stars")
}
TABLES: dict[str, Callable[[Results], str]] = {
    "correction, wordings": lambda results: block_table(results, "wordings", ("bare", "corrected", "share removed")),
    "correction, length": lambda results: by_judge(results, TASTES, LENGTH),
    "correction, real judges": lambda results: by_judge(results, map(", ".join, CELLS), RECORDED),
    "correction, policies": lambda results: table(results, POLICIES, "judge"),
    "correction, time": lambda results: block_table(results, "time", ("responses", "median", "95th percentile")),
}
