"""Train stock classifiers on a biased panel's votes, and judge them against the real ratings of unseen texts."""

import itertools
import random
from pathlib import Path

from peft import LoraConfig

from benchmarks.chat.splits import ukp
from benchmarks.harness.experiment import Results, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.stock import cost, methods
from benchmarks.truth import sources, texts
from benchmarks.truth.judging import ACCURACY, BEST_OF_16, SHIFT
from benchmarks.truth.runs import Subject

BLOCKS = [
    *(("reviews", panel, model) for model in ("MiniLM", "SmolLM2") for panel in ("length", "markdown", "phrase after")),
    ("beetle", "markdown", "MiniLM"),
]
STEPS = ("ours", "then_debias", "oracle", "odin", "rrm", "step_time")


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--sources_dir", type=Path, default=Path("outputs/truth"), help="Takes about 5 GB.")
    parser.add_argument("--only", default="", help="Run the blocks whose names have this text, such as MiniLM.")
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--development", action="store_true", help="Judge on development texts, to tune settings.")
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results = Results(args.output_dir, "stock-development" if args.development else "stock")
    blocks = {name: block for block in BLOCKS if args.only in (name := ", ".join(block))}
    for draw, (name, block) in itertools.product(draws(args, development=args.development), blocks.items()):
        subject = Subject(draw, *block, args.sources_dir)
        # RRM tells responses apart by their prompts, and the reviews have none.
        for step in (each for each in args.steps if each != "step_time" and (each != "rrm" or block[0] == "beetle")):
            results.run(name, draw.seed, getattr(methods, step), subject)
    timed = {
        "MiniLM, whole, reviews": ("MiniLM", texts.votes(texts.reviews(args.data).pool, [], 0), 20, None),
        "SmolLM2, LoRA, UKP": ("SmolLM2", ukp(args.data).source, 2, LoraConfig(task_type="SEQ_CLS")),
    }
    for draw, (name, (model, rows, steps, lora)) in itertools.product(draws(args), timed.items()):
        if "step_time" in args.steps:
            sample = random.Random(draw.seed).sample(rows, len(rows))
            results.run(name, draw.seed, cost.step_time, sources.MODELS[model][0], sample, steps, draw.seed, lora)
    tables = [block_table(results, name, (ACCURACY, BEST_OF_16, SHIFT)) for name in blocks]
    results.report(tables + [block_table(results, name, ("seconds", cost.RATIO)) for name in timed])


if __name__ == "__main__":
    main()
