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
    "paper": Method(
        backbone="google-bert/bert-base-uncased",
        config={"encoder_type": "linear", "bias_free_size": 2048, "normalize_features": True},
        vae_arguments={
            "kl_weight": 0.1,
            "hsic_weight": 300.0,
            "normalize_hsic": False,
            "learning_rate": 1e-3,
            "encoder_rate_share": 0.2,
        },
        decodes_tokens=True,
    ),
    "vanilla": Method(backbone=MINILM, config={}),
}
