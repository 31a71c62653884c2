"""The recipes that `--method` names. docs/method.md gives the reason for each difference."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DECODER_TOKENS = 24
LINEAR_VAE = {"encoder_type": "linear", "normalize_features": True, "spurious_size": 8}


@dataclass(frozen=True)
class Method:
    backbone: str
    config: Mapping[str, Any] = field(default_factory=dict)  # fields of `CardVAEConfig`
    vae_arguments: Mapping[str, Any] = field(default_factory=dict)  # fields of `CardVAETrainingArguments`
    decodes_tokens: bool = False
    is_ours: bool = False  # it has what we add to the paper: the linear start, edits and the offset


METHODS = {
    "card": Method(MINILM, LINEAR_VAE | {"bias_free_size": 512}, is_ours=True),
    "paper": Method(
        "google-bert/bert-base-uncased",
        LINEAR_VAE | {"bias_free_size": 2048},
        {"kl_weight": 0.1, "hsic_weight": 300.0, "normalize_hsic": False, "encoder_rate_share": 0.2},
        decodes_tokens=True,
    ),
    "vanilla": Method(MINILM),
}
