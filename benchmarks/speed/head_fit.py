"""The correction of a head as wide as an 8B model's, on made-up features of real texts and their edits."""

import torch

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.speed.scoring import seconds
from card_hf.biases.specs import parse_surrogates
from card_hf.closed_form.correction import fit_correction
from card_hf.closed_form.settling import held_out_folds
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.preferences import read_preferences

WIDTH, COMPONENTS = 4096, 512
# With their edits these are about 20,000 texts.
PAIRS = 4370


def head_fit(texts: list[str], seed: int) -> Rows:
    """Variances fall off as in a language model. An edit moves a text along its type's own direction, and at random."""
    sides = zip(texts[:PAIRS], texts[PAIRS : 2 * PAIRS], strict=True)
    pairs = [{"prompt": f"Review {row}: ", "chosen": one, "rejected": other} for row, (one, other) in enumerate(sides)]
    data = read_preferences(pairs, None, None, card_hf.DebiasOptions(data_seed=seed))
    held = parse_surrogates(["markdown", "sycophancy"])
    corpus = build_corpus(data, parse_surrogates(["length"]), Purpose.DEBIAS, seed, held=held)
    torch.manual_seed(seed)
    edits, spreads = corpus.edits, torch.arange(1, WIDTH + 1) ** -0.5
    latents, directions = torch.randn(len(corpus.examples), WIDTH), torch.randn(len(edits.types), WIDTH)
    latents[edits.edited] = latents[edits.original] + 0.5 * latents[edits.edited] + 0.3 * directions[edits.type]
    features = (latents * spreads) @ torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q + 0.05 * torch.randn(WIDTH)
    rewards = (latents @ (spreads * (torch.randn(WIDTH) + directions.mean(0)))).double()
    del latents

    gram = min(seconds(torch.matmul, features.T, features) for _ in range(2))
    folds = held_out_folds(corpus)
    fit = seconds(lambda: fit_correction(features, rewards, rewards, corpus, folds=folds, components=COMPONENTS))
    return {"card": {"texts": len(features), "folds": len(folds), "seconds": fit, "in Gram matrices": fit / gram}}
