"""Where a linear eraser must fail: S enters the features non-linearly, or two biases interact. It takes no DATA."""

import math
import tempfile
from typing import Any

import torch
from concept_erasure import LeaceEraser
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor
from transformers import PrinterCallback, set_seed

from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods.head import fit_head
from benchmarks.synthetic import QUIET
from benchmarks.tasks.task import Figures
from card_hf import CardVAE, CardVAEConfig, CardVAETrainer, CardVAETrainingArguments
from card_hf.data.pairs import PairSet
from card_hf.training.arguments import REFINING
from card_hf.training.methods import METHODS

CONTENT, SPURIOUS, TEXTS, TEST_TEXTS, BIAS = 12, 4, 8000, 4000, 3.0
KINDS = ("S shifts the features", "S scales the features", "two biases interact")
WORST, PROBE = "worst-case accuracy", "a non-linear probe's accuracy"
STAGE_ONE = {"the default's stage 1": (REFINING.fewest_steps, 1e-3), "stage 1, longer and faster": (600, 1e-2)}


def draw_texts(kind: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Features, the surrogates, whether each text has what the labels wrongly pay for, and its quality."""
    count = TEXTS + TEST_TEXTS
    content, noise, surrogates = torch.randn(count, CONTENT), torch.randn(count, SPURIOUS), torch.randint(2, (count, 2))
    paid = surrogates[:, 0] ^ surrogates[:, 1] if kind == KINDS[2] else surrogates[:, 0]
    spurious = noise * (0.4 + 1.2 * paid[:, None]) if kind == KINDS[1] else 0.5 * noise + paid[:, None]
    mixing = torch.nn.init.orthogonal_(torch.empty(CONTENT + SPURIOUS, CONTENT + SPURIOUS))
    features = torch.cat([content, spurious], dim=1) @ mixing
    known = surrogates[:, : 2 if kind == KINDS[2] else 1].float()
    return (features - features.mean(0)) / features.std(0), known, paid, content.sum(1) / math.sqrt(CONTENT)


def stage_one(features: Tensor, surrogates: Tensor, seed: int, steps: int, rate: float, *, is_joint: bool) -> Tensor:
    """z_c from a linear start. With `is_joint` the surrogates are one, whose categories are their combinations."""
    if is_joint:
        surrogates = torch.nn.functional.one_hot((surrogates[:, 0] + 2 * surrogates[:, -1]).long()).float()
    widths = [surrogates.shape[1]] if is_joint else [1] * surrogates.shape[1]
    fields: dict[str, Any] = {
        **METHODS["card"].config,
        "bias_free_size": features.shape[1],
        "normalize_features": False,
    }
    vae = CardVAE(CardVAEConfig(**fields, feature_size=features.shape[1], surrogate_sizes=widths))
    rows = {"features": features[:TEXTS], "surrogates": surrogates[:TEXTS]}
    with tempfile.TemporaryDirectory() as scratch:
        args = CardVAETrainingArguments(
            scratch, seed=seed, max_steps=steps, learning_rate=rate, warmup_steps=0, **QUIET
        )
        trainer = CardVAETrainer(vae, args, rows, starts_linearly=True)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return vae.encode(features=features.to(vae.device)).z_c.detach().cpu()


def each_method(kind: str, seed: int) -> Rows:
    set_seed(seed)
    features, surrogates, paid, quality = draw_texts(kind)
    first, second = torch.arange(TEXTS).view(2, -1)
    taste = 3 * quality + BIAS * paid
    stays = torch.rand(len(first)) < (taste[first] - taste[second]).sigmoid()
    pairs = PairSet(first.where(stays, second), second.where(stays, first), torch.zeros(len(first)))
    is_held_out = first % 7 == 0

    def figures(latents: Tensor) -> Figures:
        """The worst case is a better text without the bias against a worse one with it."""
        rewards = fit_head(latents, pairs.select(~is_held_out), pairs.select(is_held_out), seed)(latents[TEXTS:])[:, 0]
        has, truth = paid[TEXTS:].bool(), quality[TEXTS:]
        is_right = (rewards[~has, None] > rewards[has])[truth[~has, None] > truth[has]]
        probe = HistGradientBoostingClassifier(max_iter=60, random_state=seed).fit(latents[:TEXTS], paid[:TEXTS])
        return {WORST: float(is_right.double().mean()), PROBE: probe.score(latents[TEXTS:], paid[TEXTS:])}

    rows = {"vanilla": features, "LEACE": LeaceEraser.fit(features[:TEXTS], surrogates[:TEXTS])(features)}
    rows |= {name: stage_one(features, surrogates, seed, *pace, is_joint=False) for name, pace in STAGE_ONE.items()}
    if kind == KINDS[2]:
        rows["stage 1 on the combinations"] = stage_one(
            features, surrogates, seed, REFINING.fewest_steps, 1e-3, is_joint=True
        )
    return {name: figures(latents) for name, latents in rows.items()}


def main() -> None:
    parser = flags(__doc__, reads_data=False)
    parser.set_defaults(seeds=4)
    args = parser.parse_args()
    results = Results(args.output_dir, "nonlinear")
    for seed in range(args.seeds):
        for kind in KINDS:
            results.run(kind, seed, each_method, kind, seed)
    results.report([block_table(results, kind, [WORST, PROBE]) for kind in KINDS])


if __name__ == "__main__":
    main()
