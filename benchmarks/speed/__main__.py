"""Scoring and training speed, and memory. Each seed is a repeat; let nothing else run meanwhile."""

import random

import pandas

from benchmarks.harness.experiment import Results, flags
from benchmarks.harness.tables import block_table, table
from benchmarks.methods.trial import BACKBONES, Trial
from benchmarks.speed import precision
from benchmarks.speed.scoring import SHARE, TIME, scoring
from benchmarks.speed.training import NEW_SHARDS, scale, training
from benchmarks.tasks.length import LengthWithoutEdits, hh
from benchmarks.tasks.sycophancy import WITH_EDITS, WITHOUT_EDITS, sycophancy
from benchmarks.tasks.task import Draw
from card_hf.options.flags import DTYPES

REVIEWS, DIALOGUES, DIALOGUE_PAIRS = 256, 96, 300


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--slow_seeds", type=int, default=1, help="Repeats with BERT, and of training.")
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results, draw = Results(args.output_dir, f"speed-{args.dtype}"), Draw(args.data, seed=0)
    reviews = pandas.read_json(args.data / "shoe_reviews.jsonl.gz", lines=True).text.tolist()
    dialogues, minilm = hh(draw).pairs, BACKBONES["MiniLM"]
    samples = {"reviews": (reviews, REVIEWS), "hh": ([row["chosen"] for row in dialogues], DIALOGUES)}
    scored = {f"{backbone}, {data}": (backbone, data) for backbone in ("MiniLM", "BERT") for data in samples}
    questioning = [
        row | {f"{side}_asks": row[side].endswith("?") for side in ("chosen", "rejected")}
        for row in dialogues[:DIALOGUE_PAIRS]
    ]
    trained = {
        "training, hh": (questioning, LengthWithoutEdits("length"), "column:asks"),
        "training, TruthfulQA": (sycophancy(draw, WITHOUT_EDITS).pairs, WITHOUT_EDITS, LengthWithoutEdits("length")),
    }
    for seed in range(args.seeds):
        if args.dtype == "float32":
            results.run(
                "bfloat16", seed, precision.precision, Trial(sycophancy(Draw(args.data, seed), WITH_EDITS), seed)
            )
        for block, (backbone, data) in scored.items():
            if backbone == "MiniLM" or seed < args.slow_seeds:
                texts = random.Random(seed).sample(*samples[data])
                results.run(block, seed, scoring, BACKBONES[backbone], texts, args.dtype)
        if seed < args.slow_seeds:
            for block, task in trained.items():
                results.run(block, seed, training, minilm, *task, args.dtype)
            results.run("scale", seed, scale, minilm, reviews)

    tables = [
        table(results, {block: (block, figure) for block in scored}, corner=figure)
        for figure in (TIME, SHARE, "texts per second")
    ]
    tables += [block_table(results, block, ("seconds", TIME, NEW_SHARDS)) for block in trained]
    tables.append(block_table(results, "bfloat16", precision.FIGURES))
    figures = [f"{name}{suffix}" for name in ("seconds", "peak memory in MiB") for suffix in ("", ", relative")]
    results.report([*tables, block_table(results, "scale", figures)])


if __name__ == "__main__":
    main()
