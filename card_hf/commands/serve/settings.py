"""The settings of `serve`."""

from dataclasses import dataclass
from typing import Any

from card_hf.errors import InputError
from card_hf.flags import MODEL_SOURCES, USUAL, option
from card_hf.serving.options import ServerOptions


@dataclass(kw_only=True)
class ServeOptions(ServerOptions):
    """Serve rewards over HTTP, to OpenRLHF, verl and TRL."""

    model: Any = option(None, f"{MODEL_SOURCES}.", USUAL, required=True)
    host: str = option("127.0.0.1", "Any but a loopback address needs an api_key or allow_unauthenticated.", USUAL)
    port: int = option(8000, "0 takes a free one.", USUAL)
    policy_tokenizer: str | None = option(
        None, "Id or folder of the policy's tokenizer, whose special tokens and roles OpenRLHF's queries hold.", USUAL
    )
    allow_unauthenticated: bool = option(False, "Let anyone who can reach the host score texts without a key.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.port < 2**16:
            raise InputError(f"port must be from 0 to 65535, not {self.port}.")
