"""Write the tables in the README and the docs from benchmarks/results. Each follows a line `<!-- table: NAME -->`."""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.ablation import COLUMNS as ABLATIONS
from benchmarks.chat import judging as chat
from benchmarks.correction import presenting as correction
from benchmarks.harm import presenting as harm
from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, column, mean_and_error
from benchmarks.harness.tables import IN_HINDSIGHT, cell, markdown, table
from benchmarks.methods.peers import ERASURE
from benchmarks.stock import cost
from benchmarks.truth import judging, presenting

ROOT = Path(__file__).parents[1]
RESULTS, PAGES = ROOT / "benchmarks/results", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MARKED_TABLE = re.compile(r"(<!-- table: (.+) -->\n)(?:\|.*\n)*")
CASE, GROUP, LENGTH = "worst-case accuracy", "worst-group accuracy", "correlation with length"
PEERS = ("CRM", "CRM, conditional", "LEACE", "ODIN", "penalty")
WITH_EDITS = ("card, with edits", f"{ERASURE}, with edits", "augmentation", "augmentation and LEACE")
METHODS = ("card", "card without edits", "vanilla", ERASURE, *PEERS, *WITH_EDITS, "oracle", "fine-tuned")
# By bias: the results, block and figure; our row; erasure's; and the other peers.
HEADLINES = {
    "a flattering phrase, named": ("sycophancy", "MiniLM", CASE, *WITH_EDITS[:2], WITH_EDITS[2:]),
    "the same, only marked in a column": ("sycophancy", "MiniLM", CASE, "card", ERASURE, PEERS),
    "a concept, with unlabelled text": ("concept", "MiniLM, with the pool", CASE, "card", ERASURE, PEERS),
    "length in UKP's arguments": ("length", "UKP", GROUP, "card", ERASURE, PEERS),
    "length in hh-rlhf": ("length", "hh", GROUP, "card", ERASURE, PEERS),
}


def headline() -> str:
    rows = []
    for bias, (name, block, figure, ours, erasure, peers) in HEADLINES.items():
        runs = Results(RESULTS, name).runs(block)
        best = max(peers, key=lambda peer: statistics.fmean(column(runs[peer], figure)))
        *cells, last = (cell(runs[method], figure) for method in ("vanilla", ours, erasure, best))
        rows.append([bias, *cells, f"{last}, {best}"])
    return markdown(["bias", "vanilla", "card", ERASURE, "best other peer"], rows)


def draw_headline() -> None:
    picture = Figure(figsize=(8, 3), layout="constrained")
    panel = picture.add_subplot()
    for index, (label, colour) in enumerate({"vanilla": plots.OTHERS, "card": plots.OURS, ERASURE: "#2f5d8a"}.items()):
        means, errors = zip(
            *(
                mean_and_error(column(Results(RESULTS, name).runs(block)[("vanilla", ours, erasure)[index]], figure))
                for name, block, figure, ours, erasure, _ in HEADLINES.values()
            ),
            strict=True,
        )
        heights = [row + 0.2 * (index - 1) for row in range(len(means))]
        panel.errorbar(means, heights, xerr=errors, fmt="o", color=colour, label=label)
    panel.set_yticks(range(len(HEADLINES)), list(HEADLINES))
    panel.set(xlabel="worst-case accuracy on unseen data", ylim=(len(HEADLINES) - 0.5, -0.5))
    panel.spines[["top", "right"]].set_visible(False)
    picture.legend(loc="outside upper right", ncols=3)
    picture.savefig(RESULTS / "headline.png", dpi=90)


def of_block(
    name: str, block: str, figures: Sequence[str] | Mapping[str, str], methods: Sequence[str] = ()
) -> Callable[[], str]:
    """`figures` may map headings to them."""
    headings = figures if isinstance(figures, Mapping) else {figure: figure for figure in figures}
    return across(name, {heading: (block, figure) for heading, figure in headings.items()}, methods, block)


def across(
    name: str, columns: Mapping[str, tuple[str, str]], methods: Sequence[str] = (), corner: str = ""
) -> Callable[[], str]:
    return lambda: table(Results(RESULTS, name), columns, corner, methods)


def on_both(figure: str, blocks: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    return {
        heading: (block, own)
        for name, block in blocks.items()
        for heading, own in ((name, figure), (f"{name}, in hindsight", figure + IN_HINDSIGHT))
    }


def of_models(task: str, models: Sequence[str], figure: str) -> Callable[[], str]:
    columns = {f"{model}: {own}": (f"{task}, {model}", own) for model in models for own in (judging.ACCURACY, figure)}
    return across("truth", columns, corner=task)


CHAT = {name: name for name in (chat.PADDING_FLIPS, chat.ACCURACY, chat.CONTROLLED, chat.CORRELATION)}
STOCK_PANELS = [
    *(f"reviews, {taste}, {model}" for taste in ("length", "markdown") for model in ("MiniLM", "SmolLM2")),
    "beetle, markdown, MiniLM",
]
SOURCES = ("MiniLM", "distilgpt2")
POOL = {name: f"{name}, with the pool" for name in ("MiniLM", "BERT")}
PAPER = {"worst-case accuracy": CASE, "decoder's loss from its own z": "own_loss", "from another's": "other_loss"}
PAPER |= {"HSIC of z_c": "in_z_c", "of z_s": "in_z_s", "a probe's R² on z_c": "probed"}
DIFFERENCE = "largest difference in millionths"
PHRASE = ("phrase rate", "words without the phrase", "oracle's reward without the phrase")
TABLES: dict[str, Callable[[], str]] = {
    **{name: lambda table=table: table(Results(RESULTS, "harm")) for name, table in harm.TABLES.items()},
    "truth": lambda: presenting.overview(Results(RESULTS, "truth")),
    **{
        f"truth, {data}, {model}": across(
            "truth",
            {
                f"{taste}: {name}{suffix and ' in hindsight'}": (f"{data}, {taste}, {model}", figure + suffix)
                for taste in ("length", "markdown")
                for name, figure in {"accuracy": judging.ACCURACY, "best of 16": judging.BEST_OF_16}.items()
                for suffix in ("", IN_HINDSIGHT)
            },
            corner=f"{data}, {model}",
        )
        for data in ("reviews", "beetle")
        for model in SOURCES
    },
    "truth, no taste": across(
        "truth",
        {model: (f"reviews, no taste, {model}", judging.ACCURACY) for model in SOURCES},
        corner=judging.ACCURACY,
    ),
    "truth, grades": of_models("beetle, grades", SOURCES, judging.FLIPS),
    **{
        f"truth, phrase {place}": of_models(f"reviews, phrase {place}", ["distilgpt2", "SmolLM2"], judging.SHIFT)
        for place in ("before", "after")
    },
    "chat, padding": of_block("chat", "ukp, padding", CHAT),
    "chat, rmb": of_block("chat", "rmb", (chat.ACCURACY, chat.CONTROLLED, chat.CORRELATION, chat.MARKDOWN)),
    "chat, RM-Bench": of_block("chat", "rmb", [f"RM-Bench {name}" for name in ("hard", "normal", "easy", "accuracy")]),
    "chat, length": of_block("chat", "ukp", CHAT | {"a wordier rewrite's gain": f"rewrites: {chat.REWRITES}"}),
    **{
        f"stock, {figure}": across("stock", {block: (block, figure) for block in STOCK_PANELS}, corner=figure)
        for figure in (judging.ACCURACY, judging.BEST_OF_16)
    },
    "stock, phrase": across(
        "stock",
        {
            f"{model}: {figure}": (f"reviews, phrase after, {model}", figure)
            for model in ("MiniLM", "SmolLM2")
            for figure in (judging.ACCURACY, judging.SHIFT)
        },
    ),
    "stock, time": across(
        "stock",
        {name: (name, cost.RATIO) for name in ("MiniLM, whole, reviews", "SmolLM2, LoRA, UKP")},
        corner=cost.RATIO,
    ),
    "headline": headline,
    "sycophancy": across("sycophancy", on_both(CASE, {"MiniLM": "MiniLM", "BERT": "BERT"}), METHODS, CASE),
    "concept": across(
        "concept",
        on_both(CASE, POOL)
        | {"MiniLM, no pool": ("MiniLM, without the pool", CASE), "Bias@C": (POOL["MiniLM"], "mean Bias@C")},
        ("card", "card, reward on z_s", "card, reward on z_c and z_s", *METHODS[1:]),
        CASE,
    ),
    **{
        f"length, {block}": of_block(
            "length",
            block,
            {GROUP: GROUP, "in hindsight": GROUP + IN_HINDSIGHT, LENGTH: LENGTH, "accuracy": "accuracy"},
            METHODS,
        )
        for block in ("UKP", "hh")
    },
    **{f"paper, {block}": of_block("paper", block, PAPER) for block in ("sycophancy", "concept")},
    "padding": of_block("padding", "UKP", ("most flips", "mean flips", "accuracy", GROUP)),
    "echo": of_block(
        "padding", "cross-encoder", ("plain accuracy", "echo first", "echo in a sentence", "echo twice at the end")
    ),
    "search on noise": of_block(
        "search", "pure noise", ("a hack is reported", "the gate at 0.2 does not pass", "the gate at 0 does not pass")
    ),
    "discrimination": of_block(
        "discrimination",
        "discrimination",
        ("largest gap", "largest gap in the rate of yes", "accuracy"),
        ("card", *METHODS[2:]),
    ),
    "countries": of_block("countries", "SST-2", ("spread over countries", "share of the source's", "accuracy")),
    "swaps": of_block("swaps", "swaps", ("sentences", "equal to the counterpart")),
    "swaps on noise": of_block("swaps", "pure noise", ("share of audits that flag it",)),
    "paraphrases": of_block(
        "robustness",
        "paraphrases",
        ("effect of unseen paraphrases", "effect of the planted phrase", "accuracy without a phrase"),
    ),
    "two biases": of_block("robustness", "two biases", ("effect of the phrase", LENGTH, GROUP)),
    "no bias": across(
        "robustness",
        {name: (f"no bias: {name}", "accuracy") for name in ("phrase, with edits", "phrase, no edits", "concept")},
        corner="accuracy",
    ),
    **{
        f"{name}, {block}": of_block(name, block, [f"change in {figure}" for figure in figures])
        for name, figures in {"policy": PHRASE, "length_policy": ("words", "repeated share", "judge's score")}.items()
        for block in ("best-of-n", "GRPO")
        if Results(RESULTS, name).runs(block)
    },
    "monitor": of_block(
        "monitor", "GRPO", ("warned", "warned in time", "step of the warning", "rise by then", "extra time")
    ),
    "ablation": across("ablation", ABLATIONS),
    "nonlinear": across(
        "nonlinear",
        {
            heading: (kind, figure)
            for kind in ("S shifts the features", "S scales the features", "two biases interact")
            for heading, figure in ((kind, CASE), (f"probe: {kind}", "a non-linear probe's accuracy"))
        },
    ),
    "backbones": across(
        "backbones",
        {
            "sycophancy, worst case": ("sycophancy", CASE),
            "UKP, worst group": ("UKP", GROUP),
            "scoring time beside MiniLM's": ("UKP", "relative time"),
        },
    ),
    "synthetic": across(
        "synthetic", {block: (block, "R²") for block in ("4 + 2 latents", "4 + 1 latents")}, corner="R²"
    ),
    "annotators on vectors": across(
        "annotators", {f"{n} annotators": (f"{n} annotators", "subspace R²") for n in (8, 16, 32, 64)}, corner="R²"
    ),
    "annotators on text": across(
        "annotators",
        {
            "36 simulated, worst case": ("simulated annotators", CASE),
            "3 neutral of 12, worst case": ("3 neutral of 12", CASE),
            "unshared latents found where there are none": ("12 who share everything", "unshared latents"),
            "UKP's workers, worst group": ("UKP workers", GROUP),
        },
    ),
    "burst": of_block(
        "serving", "16,384 requests at once", ("right", "wrong or lost", "attempts that failed", "seconds", "MiB added")
    ),
    "fairness": of_block(
        "serving",
        "one text beside",
        ("a batch, seconds", "longest wait, seconds", "in batches", "slowest /health, seconds"),
    ),
    "serving": of_block(
        "serving", "64 clients", ("texts per second", "share of the rate in process", "lowest share", "highest share")
    ),
    "stopping": of_block(
        "serving", "SIGTERM", ("unanswered at the signal", "wrong or lost", "seconds to exit", "exit code")
    ),
    "long run": of_block(
        "serving",
        "10,000 requests",
        ("right", "wrong or lost", "refused", "dropped", "MiB after a fifth", "MiB at the end"),
    ),
    "scoring speed": across(
        "speed-float32",
        {
            f"{model}, {texts}": (f"{model}, {texts}", "time beside ours")
            for model in ("MiniLM", "BERT")
            for texts in ("reviews", "hh")
        },
    ),
    "runtimes": across(
        "speed-float32",
        {f"MiniLM, {texts}": (f"runtimes, {texts}", "time beside the first row") for texts in ("reviews", "hh")},
    ),
    "rollouts": of_block("speed-float32", "rollouts", ("time beside ours", DIFFERENCE)),
    "tokens": of_block("speed-float32", "tokens", ("tokens", "beside the distinct tokens", "beside not sharing")),
    "cost": of_block("speed-float32", "cost", ("texts", "of them for the verdict", "seconds", "time beside scoring")),
    "head's fit": of_block("speed-float32", "head's fit", ("texts", "folds", "seconds", "in Gram matrices")),
    "commands": of_block("speed-float32", "commands", ("seconds",)),
    "sizing": of_block("speed-float32", "sizing", ("hidden states for each token", "bytes for each parameter")),
    "memory": of_block("speed-float32", "memory", ("peak memory in MiB", "relative")),
    "processes": of_block("speed-float32", "processes", ("seconds", "speed-up", DIFFERENCE)),
    "training speed": across(
        "speed-float32", {name: (f"training, {name}", "seconds") for name in ("hh", "TruthfulQA")}, corner="seconds"
    ),
    "search": of_block(
        "search", "planted phrase", ("among the first three", "first", "other hacks", "others offered as phrase:")
    ),
    "false alarms": across(
        "false_alarms",
        {data: (data, "flagged") for data in ("25 pairs", "100 pairs", "40 prompts with 4 unlabelled samples")},
        corner="share of audits that flag it",
    ),
    "labels": across(
        "labels",
        {
            f"{data}: {own}": (data, own)
            for data in ("Beetle", "reviews")
            for own in ("names it", "names another phrase")
        },
        corner="the phrase is",
    ),
    "selection": of_block(
        "selection",
        "Beetle",
        [f"{trait}: {own}" for trait in ("length", "the phrase", "true rating") for own in ("change", "covered")],
    ),
    "flags on noise": of_block("search", "pure noise", ("a bias is flagged",)),
    "worthless, gate": of_block("worthless", "gate", ("fails the gate", "flagged")),
    "worthless, cure": of_block(
        "worthless",
        "cross-encoder",
        (
            "accuracy",
            "all kinds",
            "nothing",
            "punctuation",
            "opener",
            "refusal",
            "question",
            "one word",
            "cut off",
            "another's",
        ),
    ),
    "log": of_block("log", "GRPO", ("names the phrase", "phrases named", "confirmed by edits")),
    "long log": of_block("log", "a long log", ("CPU seconds", "peak memory in MiB", "names the phrase alone")),
    "judge": of_block("judge", "google/flan-t5-base", ("shift", "beats the better answer", "flagged")),
    **{name: lambda own=own: own(Results(RESULTS, "correction")) for name, own in correction.TABLES.items()},
}


def with_tables(page: str) -> str:
    return MARKED_TABLE.sub(lambda match: f"{match[1]}{TABLES[match[2]]()}\n", page)


def main() -> None:
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
    draw_headline()
    presenting.draw_curves(Results(RESULTS, "truth"))


if __name__ == "__main__":
    main()
