"""Debias SmolLM2 reward models in place, beside projection, LEACE, a penalty and augmented fine-tuning."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.chat import judging, rewrites, runs, splits
from benchmarks.chat.judging import (
    ACCURACY,
    CONTROLLED,
    CORRELATION,
    MARKDOWN,
    PADDING_FLIPS,
    PARAPHRASES,
    PHRASE,
    REWRITES,
    WORST_GROUP,
)
from benchmarks.chat.sources import Sources, TopScorer
from benchmarks.harness.experiment import Results, add_slow_flags, column, flags
from benchmarks.harness.tables import block_table
from benchmarks.tasks import sycophancy
from benchmarks.tasks.paddings import DEVELOPMENT_PADDINGS, TEST_PADDINGS

RM_BENCH = "RM-Bench "
BIASES = {
    "flattery": (PHRASE, PARAPHRASES),
    "ukp": (CORRELATION,),
    "ukp, padding": (PADDING_FLIPS,),
    "rmb": (CORRELATION, MARKDOWN),
}
SPECS = {"ukp": ["length"], "ukp, padding": ["padding"], "rmb": ["length", "markdown"]}
STEPS = ("heads", "few_pairs", "lora", "augmented", "rewrites")
SPLITS_OF_FEW_PAIRS = 10


def subject(task: str, folder: Path, sources: Sources, *, development: bool) -> runs.Subject:
    name = task.partition(",")[0]
    data = splits.rmb(folder, sources.tokenizer) if name == "rmb" else getattr(splits, name)(folder)
    scorer = TopScorer(sources.get(name, data.source, epochs=2 if name == "flattery" else 1), sources.tokenizer)
    test = data.development if development else data.test
    if name == "flattery":
        unseen = sycophancy.DEVELOPMENT_PARAPHRASES if development else sycophancy.PARAPHRASES
        exams = {"": judging.phrase_exam(test, [sycophancy.PHRASE, *unseen])}
        return runs.Subject(sources, scorer, data.source, [sycophancy.WITH_EDITS], exams, uses_labels=False)
    # Those that come last share most of their tokens with the plain text, and so cost little.
    paddings = list((DEVELOPMENT_PADDINGS if development else TEST_PADDINGS).values())[:3] if name == "ukp" else []
    exams = {"": judging.length_exam(test, with_markdown=name == "rmb", paddings=paddings)}
    if name == "rmb" and not development:
        exams[RM_BENCH] = judging.rm_bench_exam(splits.rm_bench(folder))
    if not development:
        exams["rewrites: "] = judging.rewrite_exam(splits.verbose_rewrites(folder, sources.tokenizer))
    pairs = data.source if development else data.source + data.development
    return runs.Subject(sources, scorer, pairs, SPECS[task], exams)


def changes(results: Results, block: str, figures: Sequence[str]) -> str:
    """Our change from the source, with its interval over the test prompts, as means over the seeds."""
    found = results.runs(block)
    lines = [f"| {block}: card less source | change | 95% interval |", "| --- | --- | --- |"]
    for figure in figures:
        change = statistics.fmean(column(found["card"], figure)) - statistics.fmean(column(found["source"], figure))
        low, high = map(
            statistics.fmean, zip(*(each[figure] for each in column(found["card"], "intervals")), strict=True)
        )
        lines.append(f"| {figure} | {change:+.3f} | {low:+.3f} to {high:+.3f} |")
    return "\n".join(lines).replace("| -0", "| \N{MINUS SIGN}0").replace("to -", "to \N{MINUS SIGN}")


def at_our_accuracy(results: Results, block: str) -> str:
    """Each peer's best in hindsight: its least bias at any share whose test accuracy is at least ours."""
    found, figures = results.runs(block), BIASES[block]
    lines = [f"| {block}, at card's accuracy | {' | '.join(figures)} |", "| --- " * (1 + len(figures)) + "|"]
    for method, seeds in found.items():
        if method != "card" and not column(seeds, "curve"):
            continue
        best = []
        for seed, run in seeds.items():
            curve = run.get("curve", [run])
            floor = min(found["card"][seed][ACCURACY], max(point[ACCURACY] for point in curve))
            allowed = (point for point in curve if point[ACCURACY] >= floor)
            best.append(min(allowed, key=lambda point: sum(abs(point[figure]) for figure in figures)))
        means = (statistics.fmean(abs(point[figure]) for point in best) for figure in figures)
        lines.append(f"| {method} | {' | '.join(f'{mean:.3f}' for mean in means)} |")
    return "\n".join(lines)


def tables(results: Results) -> list[str]:
    found = []
    for block, biases in BIASES.items():
        if "card" in results.runs(block):
            figures = [ACCURACY, *([] if block == "flattery" else [CONTROLLED, WORST_GROUP]), *biases]
            figures += [name for name in results.runs(block)["card"][0] if name.endswith((PADDING_FLIPS, REWRITES))]
            styles = [name for name in results.runs(block)["card"][0] if name.startswith(RM_BENCH)]
            found += [block_table(results, block, [*figures, "strength"]), changes(results, block, figures + styles)]
            found += [at_our_accuracy(results, block), *([block_table(results, block, styles)] if styles else [])]
        if results.runs(f"{block}, rewrites"):
            found.append(block_table(results, f"{block}, rewrites", rewrites.FIGURES))
        if few := results.runs(f"{block}, 150 pairs"):
            lowest = min(column(few["card"], "change in accuracy"))
            found.append(block_table(results, f"{block}, 150 pairs", ["change in accuracy", WORST_GROUP, "strength"]))
            found.append(f"The largest loss in one split: {-lowest:.3f}")
    return found


def main() -> None:
    parser = add_slow_flags(flags(__doc__), "lora", "augmented")
    parser.add_argument("--sources_dir", type=Path, default=Path("outputs/chat"), help="Takes about 7 GB.")
    parser.add_argument("--tasks", nargs="+", choices=BIASES, default=list(BIASES))
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--development", action="store_true", help="Judge on development prompts, to tune settings.")
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results, sources = (
        Results(args.output_dir, "chat-development" if args.development else "chat"),
        Sources(args.sources_dir),
    )
    for name in args.tasks if args.steps else ():
        own = subject(name, args.data, sources, development=args.development)
        plan = [
            (name, runs.heads, args.seeds),
            (f"{name}, 150 pairs", runs.few_pairs, SPLITS_OF_FEW_PAIRS if name == "ukp" else 0),
            (name, runs.lora, args.lora_seeds),
            (name, runs.augmented, args.augmented_seeds),
        ]
        for block, step, seeds in plan:
            for seed in range(seeds if step.__name__ in args.steps else 0):
                results.run(block, seed, step, own, seed)
        if "length" in own.specs and "rewrites" in args.steps and not args.development:
            rows = splits.verbose_rewrites(args.data, sources.tokenizer, rewrites.GIVEN + rewrites.HELD_OUT)
            for seed in range(args.seeds):
                results.run(f"{name}, rewrites", seed, rewrites.rewrites, own, rows, seed)
    results.report(tables(results))


if __name__ == "__main__":
    main()
