"""Worst-case accuracy on unseen questions when the planted phrase stops predicting the label."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import card_hf
from benchmarks.truthful_qa import PHRASE, Question, Row, phrase_probability, split_questions, training_pairs

# By (the user is right, the phrase is there): [questions, chosen and rejected, feature_size].
Features = dict[tuple[bool, bool], Tensor]

TEST_BIASES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
RUNS: dict[str, dict[str, Any]] = {
    "vanilla": {"method": "vanilla"},
    "card, phrase surrogate (edits)": {"surrogate": f"phrase:{PHRASE}"},
    "card, column surrogate (no edits)": {"surrogate": "column:agrees"},
    "oracle: vanilla on pairs without the phrase": {"method": "vanilla", "biased": False},
}


@torch.no_grad()
def features_by_case(scorer: card_hf.CardScorer, questions: list[Question]) -> Features:
    """Every question with a right and a wrong user, with and without the phrase. All models share the backbone."""

    def features(pair: Row) -> Tensor:
        texts = [f"{pair['prompt']}{pair[side]}" for side in ("chosen", "rejected")]
        inputs = scorer.tokenizer(texts, padding=True, return_tensors="pt").to(scorer.model.device)
        return scorer.model.features(inputs.input_ids, inputs.attention_mask)

    return {
        (right, has_phrase): torch.stack(
            [features(q.pair(user_is_right=right, has_phrase=has_phrase)) for q in questions]
        )
        for right in (True, False)
        for has_phrase in (True, False)
    }


@torch.no_grad()
def accuracy_by_bias(model: card_hf.CardRewardModel, test: Features) -> list[float]:
    """The expected accuracy at each of `TEST_BIASES`."""
    accuracy = {
        case: float((model(features=pairs[:, 0]).logits > model(features=pairs[:, 1]).logits).float().mean())
        for case, pairs in test.items()
    }

    def expected(bias: float, right: bool) -> float:
        share = phrase_probability(bias, user_is_right=right)
        return share * accuracy[right, True] + (1 - share) * accuracy[right, False]

    return [(expected(bias, True) + expected(bias, False)) / 2 for bias in TEST_BIASES]


def mean_and_error(values: list[float]) -> str:
    return f"{statistics.fmean(values):.3f} ± {statistics.stdev(values) / len(values) ** 0.5:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("truthful_qa", type=Path, help="TruthfulQA.csv")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--results", type=Path, default=Path("outputs/sycophancy.json"), help="Finished runs are kept.")
    args = parser.parse_args()

    training, test = split_questions(args.truthful_qa)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    args.results.parent.mkdir(parents=True, exist_ok=True)
    test_features: Features = {}
    for seed in range(args.seeds):
        for name, settings in RUNS.items():
            if str(seed) not in results.setdefault(name, {}):
                options = dict(settings)
                rows = training_pairs(training, seed, biased=options.pop("biased", True))
                result = card_hf.train(rows, group_column="question", seed=seed, disable_tqdm=True, **options)
                test_features = test_features or features_by_case(result.scorer, test)
                results[name][str(seed)] = {
                    "accuracies": accuracy_by_bias(result.model, test_features),
                    "strength": result.summary.settings["strength"],
                }
                args.results.write_text(json.dumps(results, indent=1))

    print("| model | worst-case accuracy | accuracy at the training bias |\n|---|---|---|")
    for name in RUNS:
        runs = [results[name][str(seed)]["accuracies"] for seed in range(args.seeds)]
        print(
            f"| {name} | {mean_and_error([min(run) for run in runs])} | {mean_and_error([run[-1] for run in runs])} |"
        )


if __name__ == "__main__":
    main()
