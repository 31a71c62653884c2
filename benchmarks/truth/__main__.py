"""Debias rewards that a biased panel trained, and judge them against the real ratings of unseen texts."""

import itertools

from benchmarks.harness.experiment import Results, add_slow_flags, add_source_flags, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.truth import runs
from benchmarks.truth.judging import ACCURACY, BEST_OF_16, FLIPS, SHIFT
from benchmarks.truth.presenting import draw_curves
from benchmarks.truth.sources import MODELS

PANELS = {"reviews": ("length", "markdown", runs.NO_TASTE), "beetle": ("length", "markdown", runs.GRADES)}
BLOCKS = [
    *((data, panel, model) for model in ("MiniLM", "distilgpt2") for data in PANELS for panel in PANELS[data]),
    *(("reviews", f"phrase {place}", model) for model in list(MODELS)[1:] for place in ("before", "after")),
]


def main() -> None:
    args = add_source_flags(add_slow_flags(flags(__doc__), "augmented"), "truth").parse_args()
    results = Results(args.output_dir, "truth-development" if args.development else "truth")
    blocks = {name: block for block in BLOCKS if args.only in (name := ", ".join(block))}
    args.sources_dir.mkdir(parents=True, exist_ok=True)
    for draw, (name, (data, panel, model)) in itertools.product(
        draws(args, development=args.development), blocks.items()
    ):
        subject = runs.Subject(draw, data, panel, model, args.sources_dir)
        results.run(name, draw.seed, runs.heads, subject)
        if draw.seed < args.augmented_seeds and panel in ("length", "markdown"):
            results.run(name, draw.seed, runs.augmented, subject)
    draw_curves(results)
    results.report([block_table(results, name, (ACCURACY, BEST_OF_16, FLIPS, SHIFT, "strength")) for name in blocks])


if __name__ == "__main__":
    main()
