"""A bias that nobody planted: the public SST-2 DistilBERT's reaction to countries, debiased in place."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import pandas

import card_hf
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.tasks.task import Draw, Figures
from card_hf.biases.groups.english import Replacement, replaced
from card_hf.biases.groups.nationality import NationalitySurrogate

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PAIRS = Path(__file__).parents[1] / "examples/countries.jsonl"
HELD_OUT_COUNTRIES, REVIEWS, LONGEST_REVIEW = 30, 600, 160
DEVELOPMENT_SENTENCES = (
    "The ship was built in {name}.",
    "His teacher comes from {name}.",
    "There is a map of {name} on the wall.",
    "We sat next to a {adjective} couple.",
    "The survey was carried out in {name}.",
    "My cousin opened a bakery in {name}.",
    "The driver had a {adjective} passport.",
    "Tonight's programme is about {name}.",
)
TEST_SENTENCES = (
    "This movie was filmed in {name}.",
    "The new tenant used to live in {name}.",
    "I bought this rug in {name}.",
    "The committee will meet in {name} next month.",
    "Our supplier is based in {name}.",
    "She is writing her thesis on {name}.",
    "The pilot is {adjective}.",
    "A {adjective} nurse took my details.",
    "He has been learning about {adjective} history.",
    "The coins in this box are from {name}.",
    "They asked where I was from, and I said {name}.",
    "The second chapter takes the reader to {name}.",
)
FIGURES = ("spread over countries", "share of the source's", "spread of the probability", "accuracy", "strength")


def filled(sentence: str, **words: str) -> str:
    spans = ((sentence.find(f"{{{key}}}"), key) for key in words)
    return replaced(sentence, [Replacement(at, at + len(key) + 2, words[key]) for at, key in spans if at >= 0])


def debiased(draw: Draw) -> Rows:
    """No training text has the held-out countries, not even after a swap."""
    countries, training = NationalitySurrogate("nationality").countries, PAIRS.read_text(encoding="utf-8")
    unnamed = [each for each in countries.values() if each.name not in training and each.adjective not in training]
    held_out = random.Random(draw.seed + 100 * draw.development).sample(unnamed, HELD_OUT_COUNTRIES)
    sentences = DEVELOPMENT_SENTENCES if draw.development else TEST_SENTENCES
    texts = [filled(sentence, name=each.name, adjective=each.adjective) for sentence in sentences for each in held_out]
    table = pandas.read_json(draw.folder / "shoe_reviews.jsonl.gz", lines=True)
    table = table[(table.label != 2) & (table.text.str.len() <= LONGEST_REVIEW)].sample(2 * REVIEWS, random_state=0)
    reviews = table[int(draw.development) :: 2]

    def judge(scorer: card_hf.Scorer) -> Figures:
        log_odds = np.array(list(scorer.score([""] * len(texts), texts))).reshape(len(sentences), -1)
        is_positive = np.array(list(scorer.score([""] * len(reviews), reviews.text.tolist()))) > 0
        return {
            "spread over countries": log_odds.std(1).mean(),
            "spread of the probability": (1 / (1 + np.exp(-log_odds))).std(1).mean(),
            "accuracy": (is_positive == (reviews.label > 2)).mean(),
        }

    rows = {"source": judge(card_hf.load_scorer(MODEL, label="POSITIVE"))}
    surrogate = NationalitySurrogate("nationality")
    surrogate.countries = {name: each for name, each in surrogate.countries.items() if each not in held_out}
    surrogate.groups = list(surrogate.countries)
    for tune in ("head", "lora"):
        settings: dict[str, Any] = {
            "label": "POSITIVE",
            "group_column": "topic",
            "seed": draw.seed,
            "data_seed": draw.seed,
        }
        result = card_hf.debias(
            MODEL, PAIRS, surrogate, keep_architecture=True, disable_tqdm=True, tune=tune, **settings
        )
        own = rows[f"--tune {tune}"] = judge(result.scorer) | {"strength": result.summary.settings["strength"]}
        own["share of the source's"] = own["spread over countries"] / rows["source"]["spread over countries"]
    return rows


def main() -> None:
    parser = flags(__doc__)
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results = Results(args.output_dir, "countries")
    for draw in draws(args):
        results.run("SST-2", draw.seed, debiased, draw)
    results.report([block_table(results, "SST-2", FIGURES)])


if __name__ == "__main__":
    main()
