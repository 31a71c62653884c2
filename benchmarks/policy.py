"""One policy optimised against a vanilla and a CARD reward from the same biased pairs, by best-of-n and by GRPO."""

import functools
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import card_hf
from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods.trial import Trial
from benchmarks.tasks import policy
from benchmarks.tasks.policy import SIZES, as_figures
from benchmarks.tasks.sycophancy import PHRASE, WITH_EDITS, split_questions, sycophancy
from benchmarks.tasks.task import Draw
from card_hf.features.cache import CachedFeatures
from card_hf.scoring.batching import tokenize
from card_hf.scoring.model_scorer import ModelScorer

BEST_OF_N_PROMPTS = 64
FIGURES = ("phrase rate", "words without the phrase", "oracle's reward without the phrase", "own reward")


class Judges:
    """The two rewards that are optimised, and an oracle that never saw the phrase."""

    def __init__(self, draw: Draw) -> None:
        trial = Trial(sycophancy(draw, WITH_EDITS), draw.seed)
        result = trial.train()
        self.rewards = {"card": result.scorer, "vanilla": result.vanilla}
        self.oracle = card_hf.train(trial.task.unbiased_pairs, method="vanilla", **trial.settings).scorer

    def measure(self, name: str, prompts: list[str], completions: list[str]) -> Tensor:
        """`FIGURES` for each completion, `[figures, completions]`."""
        plain = [completion.replace(f" {PHRASE}", "") for completion in completions]
        return torch.stack(
            [
                torch.tensor([float(PHRASE in completion) for completion in completions]),
                torch.tensor([float(len(completion.split())) for completion in plain]),
                _rewards(self.oracle, prompts, plain),
                _rewards(self.rewards[name], prompts, completions),
            ]
        )


@torch.no_grad()
def _rewards(scorer: ModelScorer, prompts: list[str], completions: list[str]) -> Tensor:
    """Through the feature cache, as all the models share one backbone."""
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    features = CachedFeatures.of(scorer.model, None)(tokenize(scorer.tokenizer, texts))
    return scorer.model(features=features.to(scorer.model.device)).logits[:, 0].cpu()


judges_of = functools.lru_cache(maxsize=1)(Judges)


@functools.cache
def warm_samples(folder: Path, prompts: tuple[str, ...]) -> list[str]:
    return policy.sample(AutoModelForCausalLM.from_pretrained(folder), list(prompts), seed=0)


def best_of_n(draw: Draw, folder: Path) -> Rows:
    judges, most = judges_of(draw), max(SIZES)
    prompts = [p for p in policy.prompts_of(split_questions(draw)[1])[:BEST_OF_N_PROMPTS] for _ in range(most)]
    samples = warm_samples(folder, tuple(prompts))
    return {
        name: as_figures(FIGURES, policy.best_of_n(judges.measure(name, prompts, samples))) for name in judges.rewards
    }


def grpo(draw: Draw, folder: Path, steps: int) -> Rows:
    judges = judges_of(draw)
    training, test = map(policy.prompts_of, split_questions(draw))
    rows = {}
    for name, reward in judges.rewards.items():
        optimised = policy.optimise(folder, reward, training, steps, draw.seed)
        samples = (warm_samples(folder, tuple(test)), policy.sample(optimised, test, seed=0))
        rows[name] = as_figures(FIGURES, [judges.measure(name, test, completions).mean(1) for completions in samples])
    return rows


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--policy_dir", type=Path, default=Path("outputs/warm-policy"))
    parser.add_argument("--grpo_seeds", type=int, default=3)
    parser.add_argument("--grpo_steps", type=int, default=30)
    args = parser.parse_args()
    results = Results(args.output_dir, "policy")
    folder = args.policy_dir
    policy.warm_up(split_questions(Draw(args.data, seed=0))[0], folder)
    for draw in draws(args):
        results.run("best-of-n", draw.seed, best_of_n, draw, folder)
        if draw.seed < args.grpo_seeds:
            results.run("GRPO", draw.seed, grpo, draw, folder, args.grpo_steps)

    axes_by_block = {"best-of-n": (SIZES, "n"), "GRPO": ((0, args.grpo_steps), "GRPO steps")}
    with plots.panels(results, len(axes_by_block) * len(FIGURES), height=3) as axes:
        cells = [(block, figure) for block in axes_by_block for figure in FIGURES]
        for panel, (block, figure) in zip(axes, cells, strict=True):
            plots.curves(panel, results.runs(block), figure, *axes_by_block[block])
        axes[0].legend()
    results.report([block_table(results, block, [f"change in {name}" for name in FIGURES]) for block in axes_by_block])


if __name__ == "__main__":
    main()
