"""The recipes that `--method` names. docs/method.md gives the reason for each difference."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Method:
    backbone: str
    config: Mapping[str, Any]  # fields of `CardVAEConfig`
    vae_arguments: Mapping[str, Any] = field(default_factory=dict)  # fields of `CardVAETrainingArguments`
    decodes_tokens: bool = False
    starts_linearly: bool = False
    uses_edits: bool = False
    uses_offsets: bool = False


METHODS = {
    "card": Method(
        backbone=MINILM,
        config={"encoder_type": "linear", "bias_free_size": 512, "normalize_features": True},
        vae_arguments={"learning_rate": 1e-3},
        starts_linearly=True,
        uses_edits=True,
        uses_offsets=True,
    ),
    # The paper gives beta, lambda and the batch size. The latent sizes and the learning rate are our choice.
    "paper": Method(
        backbone="google-bert/bert-base-uncased",
        config={"encoder_type": "mlp", "bias_free_size": 64, "feature_layers": [-1], "prior_units": 8},
        vae_arguments={
            "kl_weight": 0.1,
            "hsic_weight": 3.0,
            "normalize_hsic": False,
            "hsic_on_means": False,
            "normalize_elbo": False,
            "learning_rate": 1e-3,
        },
        decodes_tokens=True,
    ),
    "vanilla": Method(backbone=MINILM, config={}),
}
