"""The settings that the server reads."""

import math
from dataclasses import dataclass, field

from card_hf.errors import InputError
from card_hf.flags import HARDWARE, USUAL, check_counts, option
from card_hf.scoring.options import ScoringOptions


@dataclass(kw_only=True)
class ServerOptions(ScoringOptions):
    api_key: str | None = field(
        default=None, repr=False, metadata={"help": "The key for scoring. Default: $CARD_HF_API_KEY.", "section": USUAL}
    )
    reward_for_none: float | None = option(
        None, "What OpenRLHF, verl and /classify get where a function gives None. Default: well below the real rewards."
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
    replicas: int | None = option(None, "Copies of the model, through Ray. Needs the ray extra.", HARDWARE)
    gpus_per_replica: float | None = option(None, "Default: 1, or 0 with use_cpu or without GPUs.", HARDWARE)
    ray_address: str | None = option(None, "A running Ray cluster, such as auto. Default: start one here.", HARDWARE)
    ray_timeout: int = option(120, "Seconds to wait for the cluster to have room for the replicas.", HARDWARE)

    def __post_init__(self) -> None:
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise InputError("api_key must not be empty, or start or end with white space.")
        if not math.isfinite(self.reward_for_none or 0):
            raise InputError(f"reward_for_none must be finite, not {self.reward_for_none}.")
        check_counts(self, "max_batch_tokens", "max_queue", "max_queue_bytes", "max_request_bytes", "max_request_texts")
        check_counts(self, "max_text_characters", "shutdown_seconds", "replicas", "ray_timeout")
        if self.replicas is None and (self.ray_address or self.gpus_per_replica is not None):
            raise InputError("ray_address and gpus_per_replica need replicas.")
        if (gpus := self.gpus_per_replica) and not (0 < gpus < 1 or (gpus >= 1 and float(gpus).is_integer())):
            raise InputError(f"gpus_per_replica must be a share of one GPU or a whole number of them, not {gpus}.")
