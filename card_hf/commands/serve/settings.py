"""The settings of `serve`."""

import os
from dataclasses import dataclass, field
from typing import Any

from card_hf.errors import InputError
from card_hf.flags import DEFAULT_DTYPE, DTYPES, check_counts, option
from card_hf.scoring.options import ScoringOptions

API_KEY_VARIABLE = "CARD_HF_API_KEY"


@dataclass(kw_only=True)
class ServeOptions(ScoringOptions):
    host: str = option("127.0.0.1", "Any but a loopback address needs an api_key or allow_unauthenticated.")
    port: int = option(8000, "0 takes a free one.")
    api_key: str | None = field(
        default=None, repr=False, metadata={"help": f"What the scoring routes ask for. Default: ${API_KEY_VARIABLE}."}
    )
    allow_unauthenticated: bool = option(False, "Let anyone who can reach the host score texts without a key.")
    policy_tokenizer: str | None = option(
        None, "Id or folder of the policy's tokenizer, whose special tokens and roles OpenRLHF's queries hold."
    )
    max_batch_tokens: int = option(
        32768,
        "About how many tokens of waiting requests are scored together. If it is changed, also the most that the model "
        "reads at once.",
    )
    max_queue: int = option(1_000_000, "Texts that may wait. A request beyond them gets 503.")
    max_queue_bytes: int = option(4 * 2**30, "About how much memory waiting requests may hold. More get 503.")
    max_request_bytes: int = option(16 * 2**20, "A larger body gets 413.")
    max_request_texts: int = option(16384, "A request with more texts gets 413.")
    max_text_characters: int = option(
        200_000, "A longer prompt with its response gets 413, unless the model cuts texts to its window."
    )
    shutdown_seconds: int = option(20, "How long accepted requests may take after SIGTERM. The rest then get 503.")
    monitor: bool = option(True, "Watch the scored texts for reward hacking.")
    replicas: int | None = option(None, "Copies of the model, through Ray. Needs the ray extra.")
    gpus_per_replica: float | None = option(None, "Default: 1, or 0 with use_cpu or on a machine without GPUs.")
    ray_address: str | None = option(None, "A running Ray cluster, such as auto. Default: start one on this machine.")
    ray_timeout: int = option(120, "Seconds to wait for the cluster to free or add the replicas' GPUs and CPUs.")
    dtype: str | None = option(None, f"The backbone's type. {DEFAULT_DTYPE}", choices=("auto", *DTYPES))
    use_cpu: bool = option(False, "Score on the CPU even where there is an accelerator.")

    @property
    def source_arguments(self) -> dict[str, Any]:
        is_changed = self.max_batch_tokens != ServeOptions.max_batch_tokens
        return super().source_arguments | {"max_batch_tokens": self.max_batch_tokens if is_changed else None}

    def __post_init__(self) -> None:
        if self.api_key is None:
            self.api_key = os.environ.get(API_KEY_VARIABLE) or None
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise InputError("api_key must not be empty, or start or end with white space.")
        if not 0 <= self.port < 2**16:
            raise InputError(f"port must be from 0 to 65535, not {self.port}.")
        check_counts(self, "max_batch_tokens", "max_queue", "max_queue_bytes", "max_request_bytes", "max_request_texts")
        check_counts(self, "max_text_characters", "shutdown_seconds", "replicas", "ray_timeout")
        if self.replicas is None and (self.ray_address or self.gpus_per_replica is not None):
            raise InputError("ray_address and gpus_per_replica need replicas.")
        if (gpus := self.gpus_per_replica) and not (0 < gpus < 1 or (gpus >= 1 and float(gpus).is_integer())):
            raise InputError(f"gpus_per_replica must be a share of one GPU or a whole number of them, not {gpus}.")
