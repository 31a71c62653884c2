"""Write the tables in the README and the docs from benchmarks/results. Each follows a line `<!-- table: NAME -->`."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks import discrimination, length_policy, monitor, paper_tables
from benchmarks.correction import presenting as correction
from benchmarks.harm import presenting as harm
from benchmarks.harness.experiment import Results
from benchmarks.harness.tables import table

ROOT = Path(__file__).parents[1]
RESULTS, PAGES = ROOT / "benchmarks/results", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MARKED_TABLE = re.compile(r"(<!-- table: (.+) -->\n)(?:\|.*\n)*")
SPEED = "speed-float32"


def across(name: str, columns: Mapping[str, tuple[str, str]], corner: str = "") -> Callable[[], str]:
    """`columns` has a block and a figure for each heading."""
    return lambda: table(Results(RESULTS, name), columns, corner)


def of_block(name: str, block: str, figures: Sequence[str] = ()) -> Callable[[], str]:
    """By default with every number of the block's first row."""

    def written() -> str:
        first = next(
            each
            for record in Results(RESULTS, name).records
            if record["block"] == block
            for each in record["rows"].values()
        )
        numbers = [figure for figure, value in first.items() if isinstance(value, int | float)]
        return across(name, {figure: (block, figure) for figure in figures or numbers}, block)()

    return written


TABLES: dict[str, Callable[[], str]] = {
    **paper_tables.TABLES,
    **{name: lambda own=own: own(Results(RESULTS, "harm")) for name, own in harm.TABLES.items()},
    **{name: lambda own=own: own(Results(RESULTS, "correction")) for name, own in correction.TABLES.items()},
    "length policy": of_block("length_policy", "best of 16", length_policy.COLUMNS),
    "flattering policy": of_block("policy", "best of 16"),
    "monitor": of_block("monitor", "GRPO", monitor.FIGURES),
    "swaps": of_block("swaps", "swaps"),
    "swaps on noise": of_block("swaps", "pure noise"),
    "discrimination": of_block("discrimination", "discrimination", discrimination.FIGURES),
    "countries": of_block("countries", "SST-2", ["spread over countries", "share of the source's", "accuracy"]),
    "annotators on text": across(
        "annotators",
        {
            "36 simulated": ("simulated annotators", "worst-case accuracy"),
            "3 neutral of 12": ("3 neutral of 12", "worst-case accuracy"),
            "12 who share the bias": ("12 who share everything", "worst-case accuracy"),
            "UKP's workers": ("UKP workers", "worst-group accuracy"),
        },
        "worst-case accuracy",
    ),
    "annotators on vectors": across(
        "annotators", {f"{n} annotators": (f"{n} annotators", "subspace R²") for n in (8, 16, 32, 64)}, "R²"
    ),
    "labels": across(
        "labels",
        {
            f"{data}: {own}": (data, own)
            for data in ("Beetle", "reviews")
            for own in ("names it", "names another phrase")
        },
        "the phrase is",
    ),
    "selection": of_block(
        "selection",
        "Beetle",
        [f"{trait}: {own}" for trait in ("length", "the phrase", "true rating") for own in ("change", "covered")],
    ),
    "worthless, gate": of_block("worthless", "gate"),
    "worthless, cure": of_block("worthless", "cross-encoder"),
    "long log": of_block("log", "a long log"),
    "search": of_block("search", "planted phrase"),
    "search on noise": of_block("search", "pure noise"),
    "false alarms": across(
        "false_alarms",
        {data: (data, "flagged") for data in ("25 pairs", "100 pairs", "40 prompts with 4 unlabelled samples")},
        "share of audits that flag it",
    ),
    "rollouts": of_block(SPEED, "rollouts"),
    "tokens": of_block(SPEED, "tokens"),
    "sizing": of_block(SPEED, "sizing"),
    "scoring speed": of_block(SPEED, "reviews"),
    "serving": of_block("serving", "64 clients"),
    "burst": of_block("serving", "16,384 requests at once"),
}


def with_tables(page: str) -> str:
    return MARKED_TABLE.sub(lambda match: f"{match[1]}{TABLES[match[2]]()}\n", page)


def main() -> None:
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
