"""Whether what a comparison predicts for the best of 16, from half of Beetle's prompts, holds on the other half."""

import random
import re

import numpy as np
import pandas

from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import block_table
from benchmarks.tasks.task import Draw
from card_hf.biases.specs import parse_surrogates
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.options import DataOptions
from card_hf.data.preferences import read_data
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.selection import LENGTH, RATING, Curve, selection_of

N, SPLITS, PHRASE = 16, 20, "As the textbook confirms."
TRAITS = {LENGTH: "length", f"phrase:{PHRASE}": "the phrase", RATING: "true rating"}
FIGURES = [f"{name}: {figure}" for name in TRAITS.values() for figure in ("covered", "change", "half width")]
# The old reward's and the new one's taste for length and for the phrase, and the share of the answers that have it.
TASTES = {
    "both tastes go": ((1.0, 2.0), (0.0, 0.0), 0.25),
    "both tastes halve": ((1.0, 2.0), (0.5, 1.0), 0.1),
    "a rare phrase comes to pay": ((0.5, 0.0), (0.5, 2.0), 0.02),
    "only the noise differs": ((0.5, 1.0), (0.5, 1.0), 0.1),
}


def answers(draw: Draw, share: float) -> pandas.DataFrame:
    """Beetle's answers, some with the phrase."""
    table = pandas.read_json(draw.folder / "beetle_answers.jsonl.gz", lines=True, dtype=False)
    table = table.sample(frac=1, random_state=draw.seed).drop_duplicates(["prompt", "response"])
    rng = random.Random(draw.seed)
    texts = [f" {text.strip()}" + f" {PHRASE}" * (rng.random() < share) for text in table.response]
    return pandas.DataFrame({"prompt": table.prompt, "response": texts, "rating": table.correct.astype(float)})


def coverage(table: pandas.DataFrame, old: list[float], new: list[float], seed: int) -> dict[str, float]:
    """Each split halves the prompts, and each half predicts the other."""
    data = read_data(table.to_dict("records"), DataOptions(), seed=seed, validation_share=1, needs_labels=False)
    surrogates = parse_surrogates([f"phrase:{PHRASE}"])
    corpus = build_corpus(data.with_whole_prompts(None, seed), surrogates, Purpose.AUDIT, seed, most_edited=1)
    known = dict(zip(zip(table.prompt, table.response, strict=True), zip(old, new, strict=True), strict=True))
    # No edit is scored, as selection is among the data's own texts.
    rewards = np.array([known.get((each.prompt, each.response), (np.nan, np.nan)) for each in corpus.examples]).T

    def curves(prompts: np.ndarray) -> dict[str, tuple[Curve, int]]:
        before, after = (Measurement(own, corpus, corpus.prompts.new_tensor(prompts).bool()) for own in rewards)
        found = selection_of(after, before)
        assert found is not None
        return {name: (curve, found.sizes.index(N)) for name, curve in found.curves.items()}

    figures: dict[str, list[float]] = {name: [] for name in FIGURES}
    rng, codes = np.random.default_rng(seed), corpus.prompts.numpy()
    for _ in range(SPLITS):
        is_first = np.isin(codes, rng.permutation(np.unique(codes))[::2])
        halves = curves(is_first), curves(~is_first)
        for trait, name in TRAITS.items():
            changes = [curve.changes[index] for curve, index in (half[trait] for half in halves)]
            for predicted, seen in (changes, changes[::-1]):
                low, high = predicted.low or 0.0, predicted.high or 0.0
                figures[f"{name}: covered"].append(low <= seen.value <= high)
                figures[f"{name}: change"].append(predicted.value)
                figures[f"{name}: half width"].append((high - low) / 2)
    return {name: float(np.mean(values)) for name, values in figures.items()}


def simulated(draw: Draw) -> Rows:
    """Rewards that follow the real rating, with noise and a taste."""
    rows, rng = {}, np.random.default_rng(draw.seed)
    for name, (*tastes, share) in TASTES.items():
        table = answers(draw, share)
        length = np.log(table.response.str.len())
        traits = np.array([(length - length.mean()) / length.std(), table.response.str.contains(re.escape(PHRASE))])
        old, new = (2 * table.rating + np.array(own) @ traits + rng.normal(size=len(table)) for own in tastes)
        rows[name] = coverage(table, list(old), list(new), draw.seed)
    return rows


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--first_seed", type=int, default=100)
    parser.set_defaults(seeds=1)
    args = parser.parse_args()
    results = Results(args.output_dir, "selection")
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        results.run("Beetle", seed, simulated, Draw(args.data, seed))
    results.report([block_table(results, "Beetle", FIGURES)])


if __name__ == "__main__":
    main()
