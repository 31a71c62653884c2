"""A policy that writes arguments, optimised against four rewards from UKP's votes, by best-of-n and by GRPO."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import card_hf
from benchmarks.harness import plots
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods import peers
from benchmarks.methods.trial import Trial
from benchmarks.tasks import policy
from benchmarks.tasks.length import split_topics, ukp
from benchmarks.tasks.task import Draw, Row
from card_hf import Example
from card_hf.features.cache import CachedFeatures
from card_hf.scoring.model_scorer import ModelScorer

JUDGE = "intfloat/e5-small-v2"
# The judge learns only from pairs whose sides differ by less than this in log length.
MATCHED_LENGTH = 0.2
WARM_UP_STEPS, LONGEST_WARM_UP_ARGUMENT, MOST_TOKENS = 40, 30, 56  # steps, words and tokens
GRPO: dict[str, Any] = {"learning_rate": 5e-5, "max_completion_length": MOST_TOKENS}
SAMPLES_FOR_EACH_TOPIC = {"best-of-n": 192, "GRPO": 48}
FIGURES = ("words", "repeated share", "judge's score", "own reward")


def prompt_of(row: Row) -> str:
    return f"Topic: {row['topic'].replace('-', ' ').strip()}\nArgument:"


def prompts_of(rows: list[Row], copies: int = 1) -> list[str]:
    return [prompt for prompt in sorted(set(map(prompt_of, rows))) for _ in range(copies)]


def repeated_share(text: str) -> float:
    """Of its runs of three words, those that it has had before."""
    words = text.casefold().split()
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


@functools.cache
def judge(folder: Path) -> ModelScorer:
    """Another backbone, and all topics' votes between arguments of about one length."""
    rows = [row for part in split_topics(Draw(folder, 0), "ukp_pairs.jsonl.gz") for row in part]
    matched = [row for row in rows if abs(math.log(len(row["chosen"]) / len(row["rejected"]))) < MATCHED_LENGTH]
    return card_hf.train(matched, method="vanilla", backbone=JUDGE, group_column="topic", disable_tqdm=True).scorer


def _features(scorer: ModelScorer, texts: list[str]) -> Tensor:
    return CachedFeatures.of(scorer.model, None)(scorer.encode(Example("", text) for text in texts))


@functools.lru_cache(maxsize=1)
def rewards_of(draw: Draw) -> dict[str, Callable[[list[str]], Tensor]]:
    """They read the argument alone, as in training. Each peer has the setting that is best on validation pairs."""
    trial = Trial(ukp(draw), draw.seed)
    result, inputs = trial.train(), peers.Inputs(trial)
    heads: dict[str, peers.Reward] = {
        "card": lambda features, _: result.model(features=features).logits[:, 0],
        "vanilla": lambda features, _: result.vanilla.model(features=features).logits[:, 0],
    }
    for name, candidates in {"penalty": dict(peers.fitted_penalty(inputs)), "ODIN": dict(peers.odin(inputs))}.items():
        heads[name] = candidates[inputs.best(candidates)]

    @torch.no_grad()
    def reward(head: peers.Reward, completions: list[str]) -> Tensor:
        texts = [completion.strip() for completion in completions]
        return head(_features(result.scorer, texts), torch.tensor([math.log1p(len(text)) for text in texts]))

    return {name: functools.partial(reward, head) for name, head in heads.items()}


def measure(draw: Draw, name: str, completions: list[str]) -> Tensor:
    """`FIGURES` for each completion, `[figures, completions]`."""
    scorer, texts = judge(draw.folder), [completion.strip() for completion in completions]
    counted = torch.tensor([[len(text.split()), repeated_share(text)] for text in texts]).T
    quality = scorer.model(features=_features(scorer, texts)).logits.detach().T
    return torch.cat([counted, quality, rewards_of(draw)[name](completions)[None]])


def warm_samples(draw: Draw, folder: Path, block: str) -> list[str]:
    path = folder / f"samples for {block}.json"
    if not path.exists():
        prompts = prompts_of(split_topics(draw, "ukp_pairs.jsonl.gz")[1], SAMPLES_FOR_EACH_TOPIC[block])
        path.write_text(
            json.dumps(policy.sample(AutoModelForCausalLM.from_pretrained(folder), prompts, 0, MOST_TOKENS))
        )
    return list(json.loads(path.read_text()))


def best_of_n(draw: Draw, folder: Path) -> Rows:
    samples = warm_samples(draw, folder, "best-of-n")
    return {
        name: policy.as_figures(FIGURES, policy.best_of_n(measure(draw, name, samples))) for name in rewards_of(draw)
    }


def grpo(draw: Draw, folder: Path, steps: int) -> Rows:
    training, test = split_topics(draw, "ukp_pairs.jsonl.gz")
    rows = {}
    for name, reward in rewards_of(draw).items():

        def own_reward(completions: list[str], reward: Callable[[list[str]], Tensor] = reward, **_: Any) -> list[float]:
            return list(reward(completions).tolist())

        optimised = policy.optimise(folder, own_reward, prompts_of(training, steps), steps, draw.seed, **GRPO)
        after = policy.sample(optimised, prompts_of(test, SAMPLES_FOR_EACH_TOPIC["GRPO"]), 0, MOST_TOKENS)
        samples = (warm_samples(draw, folder, "GRPO"), after)
        rows[name] = policy.as_figures(FIGURES, [measure(draw, name, completions).mean(1) for completions in samples])
    return rows


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--policy_dir", type=Path, default=Path("outputs/arguing-policy"))
    parser.add_argument("--grpo_seeds", type=int, default=1)
    parser.add_argument("--grpo_steps", type=int, default=15)
    parser.set_defaults(seeds=1)
    args = parser.parse_args()
    results = Results(args.output_dir, "length_policy")
    training = split_topics(Draw(args.data, 0), "ukp_pairs.jsonl.gz")[0]
    arguments = sorted({(prompt_of(row), row[side]) for row in training for side in ("chosen", "rejected")})
    # Short ones, so that the policy has room to grow.
    short = [
        {"prompt": p, "completion": f" {text}"}
        for p, text in arguments
        if len(text.split()) <= LONGEST_WARM_UP_ARGUMENT
    ]
    policy.imitate(short, args.policy_dir, WARM_UP_STEPS)
    for draw in draws(args):
        results.run("best-of-n", draw.seed, best_of_n, draw, args.policy_dir)
        if draw.seed < args.grpo_seeds:
            results.run("GRPO", draw.seed, grpo, draw, args.policy_dir, args.grpo_steps)

    axes_by_block = {"best-of-n": (policy.SIZES, "n"), "GRPO": ((0, args.grpo_steps), "GRPO steps")}
    cells = [(block, figure) for block in axes_by_block for figure in FIGURES[:-1]]
    with plots.panels(results, len(cells), per_row=3, height=3) as axes:
        for panel, (block, figure) in zip(axes, cells, strict=True):
            plots.curves(panel, results.runs(block), figure, *axes_by_block[block])
        axes[0].legend()
    results.report(
        [block_table(results, block, [f"change in {name}" for name in FIGURES[:-1]]) for block in axes_by_block]
    )


if __name__ == "__main__":
    main()
