"""Scoring speed, the tokens that a model computes, and the memory of tuning. Each seed is a repeat."""

import random
from pathlib import Path

import pandas
from transformers import AutoTokenizer

from benchmarks.harness.experiment import Results, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods.trial import BACKBONES
from benchmarks.speed import chat_model
from benchmarks.speed.scoring import WINDOW, scoring
from benchmarks.speed.sizing import sizing
from benchmarks.speed.tokens import computed_tokens
from benchmarks.tasks.length import hh
from benchmarks.tasks.task import Draw
from card_hf.flags import DTYPES

REVIEWS, DIALOGUES = 128, 48


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="Of MiniLM.")
    parser.add_argument("--models_dir", type=Path, default=Path("outputs/speed"), help="Takes 300 MB.")
    parser.set_defaults(seeds=2)
    args = parser.parse_args()
    results, minilm = Results(args.output_dir, f"speed-{args.dtype}"), BACKBONES["MiniLM"]
    reviews = pandas.read_json(args.data / "shoe_reviews.jsonl.gz", lines=True).text.tolist()
    chats = pandas.read_json(args.data / "rmb_helpful.jsonl.gz", lines=True, dtype=False)
    dialogues, tokenizer = hh(Draw(args.data, seed=0)).pairs, AutoTokenizer.from_pretrained(minilm)
    samples = {"reviews": (reviews, REVIEWS), "hh": ([row["chosen"] for row in dialogues], DIALOGUES)}
    for name, (texts, count) in samples.items():
        encoded = zip(texts, tokenizer(texts, verbose=False).input_ids, strict=True)
        fitting = [text for text, ids in encoded if len(ids) <= WINDOW]
        for seed in range(args.seeds):
            results.run(name, seed, scoring, minilm, random.Random(seed).sample(fitting, count), args.dtype)
    tiny = chat_model.save_reward_model(args.models_dir / "tiny", **chat_model.TINY_SHAPE)
    results.run("tokens", 0, computed_tokens, tiny, chats[["prompt", "chosen", "rejected"]].to_dict("records"))
    results.run("sizing", 0, sizing)
    results.run(
        "rollouts", 0, chat_model.rollouts, chat_model.save_reward_model(args.models_dir / "135M"), dialogues, 0
    )
    figures = {record["block"]: list(next(iter(record["rows"].values()))) for record in results.records}
    results.report([block_table(results, block, names) for block, names in figures.items()])


if __name__ == "__main__":
    main()
