"""How well stage 1 recovers known bias-free latents (the paper's section 5.1), beside the same VAE without S."""

import tempfile
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PrinterCallback, set_seed

from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import table
from benchmarks.tasks.synthetic import BIAS_FREE_SIZE, Sample, causal_sample, subspace_r2
from card_hf import CardVAE, CardVAEConfig, CardVAETrainer, CardVAETrainingArguments

SPURIOUS_SIZES = {"4 + 2 latents": 2, "4 + 1 latents": 1}
# Chosen on seeds 100 to 103. The defaults suit hundreds of features, not six.
SHARED: dict[str, Any] = {"normalize_elbo": False, "normalize_hsic": False, "warmup_steps": 0}
LINEAR = {"learning_rate": 2e-2, "kl_weight": 0.03}
# The second spurious latent leaves a faint trace in HSIC, which takes a large batch and weight to follow.
# From a random start that weight can trap the encoder, so a mild phase comes first.
CARD = (
    LINEAR | {"max_steps": 500, "hsic_weight": 100.0},
    LINEAR | {"max_steps": 700, "hsic_weight": 3000.0, "per_device_train_batch_size": 600},
)
PAPER = ({"max_steps": 1500, "learning_rate": 3e-3, "kl_weight": 0.1, "hsic_weight": 3.0, "hsic_on_means": False},)
QUIET: dict[str, Any] = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def recovery(
    training: Sample,
    held_out: Sample,
    seed: int,
    encoder: str,
    phases: Iterable[dict[str, Any]],
    *,
    sees_s: bool = True,
) -> float:
    set_seed(seed)
    width = training.features.shape[1]
    sizes: dict[str, Any] = {
        "bias_free_size": BIAS_FREE_SIZE,
        "spurious_size": width - BIAS_FREE_SIZE,
        "encoder_hidden_size": 64,
    }
    vae = CardVAE(CardVAEConfig(feature_size=width, encoder_type=encoder, **sizes))
    rows = {"features": training.features, "surrogates": training.surrogates * sees_s}
    for settings in phases:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = CardVAETrainingArguments(scratch, seed=seed, **SHARED, **QUIET, **settings)
            trainer = CardVAETrainer(vae, arguments, rows)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
    with torch.no_grad():
        return subspace_r2(vae.encode(features=held_out.features.to(vae.device)).z_c.cpu(), held_out.z_c)


def each_method(seed: int, spurious_size: int) -> Rows:
    run = (*causal_sample(seed, spurious_size), seed)
    without_hsic = [phase | {"hsic_weight": 0.0} for phase in CARD]
    return {
        "card": {"R²": recovery(*run, "linear", CARD)},
        "paper's constants": {"R²": recovery(*run, "mlp", PAPER)},
        "control without S": {"R²": recovery(*run, "linear", without_hsic, sees_s=False)},
    }


def main() -> None:
    args = flags(__doc__, reads_data=False).parse_args()
    results = Results(args.output_dir, "synthetic")
    for block, spurious_size in SPURIOUS_SIZES.items():
        for seed in range(args.seeds):
            results.run(block, seed, each_method, seed, spurious_size)
    columns = {f"R², {block}": (block, "R²") for block in SPURIOUS_SIZES}
    results.report([table(results, columns)])


if __name__ == "__main__":
    main()
