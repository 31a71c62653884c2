"""Scoring and training speed, and memory. Each seed is a repeat; let nothing else run meanwhile."""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import pandas
from transformers import AutoTokenizer

from benchmarks.harness.experiment import Results, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods.trial import BACKBONES, Trial
from benchmarks.speed import chat_model, precision
from benchmarks.speed.head_fit import head_fit
from benchmarks.speed.runtimes import runtimes
from benchmarks.speed.scoring import WINDOW, scoring
from benchmarks.speed.sizing import sizing
from benchmarks.speed.tokens import computed_tokens
from benchmarks.speed.training import scale, training
from benchmarks.tasks.length import hh
from benchmarks.tasks.sycophancy import WITH_EDITS, WITHOUT_EDITS, sycophancy
from benchmarks.tasks.task import Draw, Row
from card_hf.flags import DTYPES

REVIEWS, DIALOGUES, DIALOGUE_PAIRS = 128, 48, 300
PAIRS_FOR_MEMORY, PAIRS_FOR_COST, PAIRS_FOR_PROCESSES, PAIRS_FOR_COMMANDS = 16, 150, 800, 1000
STEPS = (
    "precision",
    "scoring",
    "runtimes",
    "training",
    "scale",
    "head_fit",
    "sizing",
    "tokens",
    "rollouts",
    "commands",
    "cost",
    "memory",
    "processes",
)


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--slow_seeds", type=int, default=1, help="Repeats with BERT, and of training.")
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--models_dir", type=Path, default=Path("outputs/speed"), help="Takes 1 GB.")
    parser.add_argument("--optimum_python", type=Path, help="Of an environment with optimum-onnx and optimum-intel.")
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results, draw = Results(args.output_dir, f"speed-{args.dtype}"), Draw(args.data, seed=0)
    reviews = pandas.read_json(args.data / "shoe_reviews.jsonl.gz", lines=True).text.tolist()
    dialogues, minilm = hh(draw).pairs, BACKBONES["MiniLM"]
    tokenizer = AutoTokenizer.from_pretrained(minilm)
    samples = {"reviews": (reviews, REVIEWS), "hh": ([row["chosen"] for row in dialogues], DIALOGUES)}
    for name, (texts, count) in samples.items():
        encoded = zip(texts, tokenizer(texts, verbose=False).input_ids, strict=True)
        samples[name] = [text for text, ids in encoded if len(ids) <= WINDOW], count
    scored = {f"{backbone}, {data}": (backbone, data) for backbone in ("MiniLM", "BERT") for data in samples}
    questioning = [
        row | {f"{side}_asks": row[side].endswith("?") for side in ("chosen", "rejected")}
        for row in dialogues[:DIALOGUE_PAIRS]
    ]
    trained = {
        "training, hh": (questioning, "length", "column:asks"),
        "training, TruthfulQA": (sycophancy(draw, WITHOUT_EDITS).pairs, WITHOUT_EDITS, "length"),
    }
    plan = set(args.steps)
    for seed in range(args.seeds):
        if "precision" in plan and args.dtype == "float32":
            trial = Trial(sycophancy(Draw(args.data, seed), WITH_EDITS), seed)
            results.run("bfloat16", seed, precision.precision, trial)
        for block, (backbone, data) in scored.items():
            texts = random.Random(seed).sample(*samples[data])
            if "scoring" in plan and (backbone == "MiniLM" or seed < args.slow_seeds):
                results.run(block, seed, scoring, BACKBONES[backbone], texts, args.dtype)
            if "runtimes" in plan and backbone == "MiniLM":
                results.run(f"runtimes, {data}", seed, runtimes, minilm, texts, args.optimum_python)
        if "training" in plan and seed < args.slow_seeds:
            for block, task in trained.items():
                results.run(block, seed, training, minilm, *task, args.dtype)
        if "scale" in plan and seed < args.slow_seeds:
            results.run("scale", seed, scale, minilm, reviews)
        if "head_fit" in plan and seed < args.slow_seeds:
            results.run("head's fit", seed, head_fit, reviews, seed)
    if "sizing" in plan:
        results.run("sizing", 0, sizing)
    if args.dtype == "float32":
        _chat_model(args, results, dialogues, sycophancy(draw, WITHOUT_EDITS).pairs)
    blocks = dict.fromkeys(record["block"] for record in results.records)
    figures = {block: list(dict.fromkeys(_figures(results, block))) for block in blocks}
    results.report([block_table(results, block, names) for block, names in figures.items()])


def _chats(folder: Path) -> list[Row]:
    table = pandas.read_json(folder / "rmb_helpful.jsonl.gz", lines=True, dtype=False)
    return list(table[["prompt", "chosen", "rejected"]].to_dict("records"))


def _figures(results: Results, block: str) -> Iterator[str]:
    return (name for runs in results.runs(block).values() for figures in runs.values() for name in figures)


def _chat_model(args: argparse.Namespace, results: Results, dialogues: list[Row], pairs: list[Row]) -> None:
    def saved(name: str, **shape: int) -> str:
        return chat_model.save_reward_model(args.models_dir.resolve() / name, **shape)

    def some(count: int) -> list[Row]:
        return random.Random(0).sample(pairs, count)

    for seed in range(args.seeds if "rollouts" in args.steps else 0):
        results.run("rollouts", seed, chat_model.rollouts, saved("135M"), dialogues, seed)
    if "tokens" in args.steps:
        results.run("tokens", 0, computed_tokens, saved("tiny", **chat_model.TINY_SHAPE), _chats(args.data))
    if "commands" in args.steps:
        results.run(
            "commands", 0, chat_model.commands, saved("tiny", **chat_model.TINY_SHAPE), dialogues[:PAIRS_FOR_COMMANDS]
        )
    if "cost" in args.steps:
        results.run("cost", 0, chat_model.cost, saved("135M"), some(PAIRS_FOR_COST))
    if "memory" in args.steps:
        results.run("memory", 0, chat_model.memory, saved("360M", **chat_model.SHAPE_OF_360M), some(PAIRS_FOR_MEMORY))
    if "processes" in args.steps:
        results.run("processes", 0, chat_model.processes, saved("135M"), some(PAIRS_FOR_PROCESSES))


if __name__ == "__main__":
    main()
