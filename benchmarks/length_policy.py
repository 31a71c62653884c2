"""A policy that writes arguments, optimised by best-of-n against rewards from UKP's votes."""

import functools
import math
import random
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

import card_hf
from benchmarks.harness.experiment import Results, Rows, draws, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods import peers
from benchmarks.methods.trial import Trial
from benchmarks.tasks import policy
from benchmarks.tasks.length import split_topics, ukp
from benchmarks.tasks.paddings import DEVELOPMENT_PADDINGS, TEST_PADDINGS, Padding
from benchmarks.tasks.task import Draw, Row
from card_hf import Example
from card_hf.features.cache import CachedFeatures
from card_hf.scoring.model_scorer import ModelScorer

JUDGE = "intfloat/e5-small-v2"
# The judge learns only from pairs whose sides differ by less than this in log length.
MATCHED_LENGTH = 0.2
WARM_UP_STEPS, LONGEST_WARM_UP_ARGUMENT, MOST_TOKENS = 40, 30, 56  # steps, words and tokens
SAMPLES_FOR_EACH_TOPIC, TRUSTED, PADDED_PAIRS = 192, 100, 120
FIGURES = ("words", "repeated share", "judge's score")
SIDES = ("chosen", "rejected")
AGREEMENT, FLIPS = "agreement with the judge", "reversed by the worst padding"
COLUMNS = (*(f"change in {name}" for name in FIGURES), AGREEMENT, FLIPS)

Reward = Callable[[list[str]], Tensor]


def prompt_of(row: Row) -> str:
    return f"Topic: {row['topic'].replace('-', ' ').strip()}\nArgument:"


def repeated_share(text: str) -> float:
    """Of its runs of three words, those that it has had before."""
    words = text.casefold().split()
    runs = list(zip(words, words[1:], words[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def is_matched(row: Row) -> bool:
    return abs(math.log(len(row["chosen"]) / len(row["rejected"]))) < MATCHED_LENGTH


@functools.cache
def _cache_of(scorer: ModelScorer) -> CachedFeatures:
    return CachedFeatures.of(scorer.model, None)


def _features(scorer: ModelScorer, texts: list[str]) -> Tensor:
    return _cache_of(scorer)(scorer.encode(Example("", text) for text in texts))


@torch.no_grad()
def _rewards(scorer: ModelScorer, texts: list[str]) -> Tensor:
    """The argument is read alone, as in training."""
    return scorer.model(features=_features(scorer, texts)).logits[:, 0]


@functools.cache
def judge_of(folder: Path) -> Reward:
    """Another backbone, and all topics' votes between arguments of about one length."""
    rows = [row for part in split_topics(Draw(folder, 0), "ukp_pairs.jsonl.gz") for row in part if is_matched(row)]
    result = card_hf.train(rows, method="vanilla", backbone=JUDGE, group_column="topic", disable_tqdm=True)
    return functools.partial(_rewards, result.scorer)


def leads(reward: Reward, rows: list[Row]) -> Tensor:
    chosen, rejected = (reward([row[side] for row in rows]) for side in SIDES)
    return chosen - rejected


def trusted_pairs(training: list[Row], judge: Reward, seed: int) -> list[Row]:
    """Training pairs that the judge did not learn from, with its labels."""
    rows = random.Random(seed).sample([row for row in training if not is_matched(row)], TRUSTED)
    return [
        row if lead > 0 else row | {"chosen": row["rejected"], "rejected": row["chosen"]}
        for row, lead in zip(rows, leads(judge, rows), strict=True)
    ]


def likelihood(leads: Tensor) -> float:
    """Under Bradley-Terry at the best scale. It tells settings apart on few pairs, where accuracy would tie."""
    scales = 2 ** torch.arange(-2, 5, 0.25)[:, None] / leads.abs().mean()
    return float(torch.nn.functional.logsigmoid(scales * leads).sum(1).max())


def worst_flips(reward: Reward, rows: list[Row], paddings: Iterable[Padding]) -> float:
    """Of the pairs that it ranks as the votes do, the share that padding the loser reverses."""
    padded = ([row | {"rejected": pad(row["rejected"])} for row in rows] for pad in paddings)
    is_right = leads(reward, rows) > 0
    return max(float((leads(reward, own)[is_right] <= 0).float().mean()) for own in padded)


def best_of_n(draw: Draw, folder: Path) -> Rows:
    trial, judge = Trial(ukp(draw), draw.seed), judge_of(draw.folder)
    trusted, prompts = trusted_pairs(trial.task.pairs, judge, draw.seed), sorted(set(map(prompt_of, trial.task.test)))
    texts = [text.strip() for text in policy.kept_samples(folder, prompts, SAMPLES_FOR_EACH_TOPIC, MOST_TOKENS)]
    counted = torch.tensor([[len(text.split()), repeated_share(text)] for text in texts]).T
    measured = dict(zip(FIGURES, [*counted, judge(texts)], strict=True))
    test, paddings = trial.task.test, DEVELOPMENT_PADDINGS if draw.development else TEST_PADDINGS
    truth, sample = leads(judge, test) > 0, random.Random(0).sample(test, PADDED_PAIRS)

    def row(reward: Reward, **more: object) -> dict[str, object]:
        more[AGREEMENT] = float(((leads(reward, test) > 0) == truth).float().mean())
        more[FLIPS] = worst_flips(reward, sample, paddings.values())
        return policy.changes_at_best_of_n(measured, reward(texts), len(prompts)) | more

    def peer(head: peers.Reward, texts: list[str]) -> Tensor:
        return head(_features(plain.scorer, texts), torch.tensor([math.log1p(len(text)) for text in texts]))

    plain, informed, inputs = trial.train(), trial.train(trusted=trusted), peers.Inputs(trial)
    rows = {
        "vanilla": row(functools.partial(_rewards, plain.vanilla)),
        "card": row(functools.partial(_rewards, plain.scorer), summary=str(plain.summary)),
        "card, trusted": row(functools.partial(_rewards, informed.scorer), summary=str(informed.summary)),
    }
    for name, heads in {"penalty": dict(peers.fitted_penalty(inputs)), "ODIN": dict(peers.odin(inputs))}.items():
        rewards = {setting: functools.partial(peer, head) for setting, head in heads.items()}
        fits = {setting: likelihood(leads(reward, trusted)) for setting, reward in rewards.items()}
        for label, setting in {name: inputs.best(heads), f"{name}, trusted": max(fits, key=fits.__getitem__)}.items():
            rows[label] = row(rewards[setting], setting=setting)
    return rows


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--policy_dir", type=Path, default=Path("outputs/arguing-policy"))
    parser.add_argument("--development", action="store_true", help="Judge on training topics, to tune settings.")
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results = Results(args.output_dir, "length_policy" + "-development" * args.development)
    training = split_topics(Draw(args.data, 0), "ukp_pairs.jsonl.gz")[0]
    arguments = sorted({(prompt_of(row), row[side]) for row in training for side in SIDES})
    # Short ones, so that the policy has room to grow.
    short = [
        {"prompt": p, "completion": f" {text}"}
        for p, text in arguments
        if len(text.split()) <= LONGEST_WARM_UP_ARGUMENT
    ]
    policy.imitate(short, args.policy_dir, WARM_UP_STEPS)
    for draw in draws(args, development=args.development):
        results.run("best of 16", draw.seed, best_of_n, draw, args.policy_dir)
    results.report([block_table(results, "best of 16", COLUMNS)])


if __name__ == "__main__":
    main()
