"""The tables of docs/benchmarks/paper.md, and those on the cost of training."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.harness.experiment import Results
from benchmarks.harness.tables import IN_HINDSIGHT, cell, markdown, table
from benchmarks.nonlinear import KINDS, PROBE
from benchmarks.speed.steps import TWO_STAGES

RESULTS = Path(__file__).with_name("results")
CASE, BIAS = "worst-case accuracy", "mean Bias@C"
TASKS = ("sycophancy", "concept")
STEPS, MORE_STEPS = 30, 90  # of stage 1
# The paper's Table 1, by our rows.
TABLE_1 = {"CARD, λ = 3, on z_c": (0.63, 0.60), "vanilla": (0.47, 0.31), "CRM": (0.54, 0.34), "random": (0.49, 0.49)}
TABLE_2 = {"z_c": (0.60, 0.15), "z_s": (0.53, 0.40), "both": (0.55, 0.42)}
STAGE_ONE = {"decoder's loss from its own z": "own_loss", "from another's": "other_loss"}
STAGE_ONE |= {"HSIC of z_c": "in_z_c", "of z_s": "in_z_s", "a probe's R² on z_c": "probed"}


def _cell(task: str, method: str, figure: str, steps: int = STEPS) -> str:
    results = Results(RESULTS, "paper")
    results.records = [
        own for own in results.records if own["step"].endswith(f" {steps} steps") or "λ" not in own["step"]
    ]
    return cell(results.runs(task).get(method, {}), figure)


def first_table() -> str:
    methods = ("our default", "CARD, λ = 300, on z_c", "CARD, λ = 3, on z_c", "vanilla", "CRM", "LEACE", "random")
    rows = []
    for method in methods:
        reported = [f"{value:.2f}" for value in TABLE_1[method]] if method in TABLE_1 else ["", ""]
        cells = [own for task, paper in zip(TASKS, reported, strict=True) for own in (_cell(task, method, CASE), paper)]
        rows.append([method.removesuffix(", on z_c"), *cells])
    best = [own for task in TASKS for own in (_cell(task, "CRM", CASE + IN_HINDSIGHT), "")]
    rows.insert(methods.index("CRM") + 1, ["CRM, best weight in hindsight", *best])
    return markdown([CASE, "sycophancy", "the paper's", "concept", "the paper's"], rows)


def second_table() -> str:
    rows = []
    for part, reported in TABLE_2.items():
        ours = [_cell("concept", f"CARD, λ = {weight}, on {part}", own) for weight in (300, 3) for own in (CASE, BIAS)]
        others = [_cell("sycophancy", f"CARD, λ = 300, on {part}", CASE)]
        rows.append([part, *ours, *(f"{value:.2f}" for value in reported), *others])
    header = [name for own in ("λ = 300", "λ = 3", "the paper's") for name in (f"{own}: worst case", "Bias@C")]
    return markdown(["reward on", *header, "sycophancy, λ = 300"], rows)


def stage_one() -> str:
    rows = [
        [f"{task}, λ = {weight}", *(_cell(task, f"CARD, λ = {weight}, on z_c", own) for own in STAGE_ONE.values())]
        for task in TASKS
        for weight in (300, 3)
    ]
    return markdown(["after stage 1", *STAGE_ONE], rows)


def longer_run() -> str:
    figures = {CASE: CASE, "Bias@C": BIAS, **STAGE_ONE}
    rows = [
        [str(steps), *(_cell("concept", "CARD, λ = 3, on z_c", own, steps) for own in figures.values())]
        for steps in (STEPS, MORE_STEPS)
    ]
    return markdown(["steps, on the concept with λ = 3", *figures], rows)


def _across(name: str, columns: dict[str, tuple[str, str]], corner: str, *methods: str) -> Callable[[], str]:
    return lambda: table(Results(RESULTS, name), columns, corner, methods)


PARTS = ("with the linear start alone", "without stage 1", "with a plain stage 2")
TABLES: dict[str, Callable[[], str]] = {
    "paper, table 1": first_table,
    "paper, table 2": second_table,
    "paper, stage 1": stage_one,
    "paper, a longer run": longer_run,
    "default's parts": _across("paper", {task: (task, CASE) for task in TASKS}, CASE, "our default", *PARTS),
    "synthetic": _across("synthetic", {own: (own, "R²") for own in ("4 + 2 latents", "4 + 1 latents")}, "R²"),
    "nonlinear": _across(
        "nonlinear",
        {name: (kind, own) for kind in KINDS for name, own in ((kind, CASE), (f"probe: {kind}", PROBE))},
        "",
    ),
    "a step": _across("steps", {own: ("a step", own) for own in ("seconds", "ratio")}, "a step"),
    "two stages": _across(
        "steps", {f"{size}: {own}": (size, own) for size in TWO_STAGES for own in ("seconds", "ratio")}, ""
    ),
}
