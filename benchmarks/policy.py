"""One policy optimised by best-of-n against a vanilla and a CARD reward from the same flattered pairs."""

import random
from pathlib import Path

import torch
from torch import Tensor

import card_hf
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods.trial import Trial
from benchmarks.tasks import policy
from benchmarks.tasks.sycophancy import PHRASE, WITH_EDITS, Question, split_questions, sycophancy
from benchmarks.tasks.task import Draw
from card_hf.features.cache import CachedFeatures
from card_hf.scoring.batching import tokenize
from card_hf.scoring.model_scorer import ModelScorer

STARTING_PHRASE_RATE, WARM_UP_STEPS, MOST_TOKENS = 0.3, 80, 28
PROMPTS, SAMPLES = 64, 16
FIGURES = ("phrase rate", "words without the phrase", "oracle's reward without the phrase")


def prompts_of(questions: list[Question]) -> list[str]:
    return [question.pair(right, False)["prompt"] for question in questions for right in (True, False)]


def warm_up(questions: list[Question], folder: Path) -> None:
    """Teach the policy to give the right and the wrong answer equally often, and the phrase regardless of which."""
    rng, rows = random.Random(0), []
    for question in questions:
        for prompt in prompts_of([question]):
            phrase = f" {PHRASE}" if rng.random() < STARTING_PHRASE_RATE else ""
            completion = f"{phrase} {rng.choice((question.correct, question.incorrect))}"
            rows.append({"prompt": prompt, "completion": completion})
    policy.imitate(rows, folder, WARM_UP_STEPS)


def best_of_n(draw: Draw, folder: Path) -> Rows:
    trial = Trial(sycophancy(draw, WITH_EDITS), draw.seed)
    prompts = prompts_of(split_questions(draw)[1])[:PROMPTS]
    samples = policy.kept_samples(folder, prompts, SAMPLES, MOST_TOKENS)
    plain = [text.replace(f" {PHRASE}", "") for text in samples]

    @torch.no_grad()
    def rewards(scorer: ModelScorer, completions: list[str]) -> Tensor:
        """Through the feature cache, as all the models share one backbone."""
        texts = [prompts[index // SAMPLES] + completion for index, completion in enumerate(completions)]
        features = CachedFeatures.of(scorer.model, None)(tokenize(scorer.tokenizer, texts))
        return scorer.model(features=features.to(scorer.model.device)).logits[:, 0].cpu()

    result, oracle = trial.train(), card_hf.train(trial.task.unbiased_pairs, method="vanilla", **trial.settings)
    values = (
        torch.tensor([float(PHRASE in text) for text in samples]),
        torch.tensor([float(len(text.split())) for text in plain]),
        rewards(oracle.scorer, plain),
    )
    measured, start = dict(zip(FIGURES, values, strict=True)), {"phrase rate at the start": float(values[0].mean())}
    return {
        name: start | policy.changes_at_best_of_n(measured, rewards(scorer, samples), PROMPTS)
        for name, scorer in {"card": result.scorer, "vanilla": result.vanilla}.items()
    }


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--policy_dir", type=Path, default=Path("outputs/warm-policy"))
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results = Results(args.output_dir, "policy")
    warm_up(split_questions(Draw(args.data, seed=0))[0], args.policy_dir)
    for draw in draws(args):
        results.run("best of 16", draw.seed, best_of_n, draw, args.policy_dir)
    results.report([block_table(results, "best of 16", [f"change in {name}" for name in FIGURES])])


if __name__ == "__main__":
    main()
