"""How to load and read a reward model, on every command that takes one."""

from dataclasses import dataclass, fields
from typing import Any

from card_hf.flags import DEFAULT_DTYPE, DTYPES, HARDWARE, MAX_BATCH_TOKENS, MODEL, USUAL, option

GUARDS = ("none", "tokens", "all")
RUNTIMES = ("torch", "openvino")


@dataclass(kw_only=True)
class SourceOptions:
    as_chat: bool | None = option(
        None,
        "Send plain texts through the chat template, or to a function as messages. Default: if it has a template.",
        MODEL,
    )
    text_pair: bool | None = option(
        None, "Give prompt and response as two texts. Default: for models known to be trained so.", MODEL
    )
    label: str | None = option(
        None, "For a classifier with several labels: the one whose log-odds are the reward.", MODEL
    )
    response_guard: str | None = option(
        None,
        "tokens: a special token's text in a response is only text. all: nor do trailing white space, invisible or "
        "look-alike characters count. Default: a CARD model's own setting, and else tokens.",
        MODEL,
        choices=GUARDS,
    )
    revision: str | None = option(None, "The model's branch, tag or commit on the Hub.", MODEL)
    trust_remote_code: bool = option(False, "Run the code that a model's repository brings.", MODEL)
    device_map: str | None = option(
        None,
        "Spread a model that exceeds one device.",
        HARDWARE,
        choices=("auto", "balanced", "balanced_low_0", "sequential"),
    )
    max_batch_tokens: int | None = option(None, MAX_BATCH_TOKENS, HARDWARE)

    @property
    def source_arguments(self) -> dict[str, Any]:
        """Keywords for `load_scorer`."""
        return {field.name: getattr(self, field.name) for field in fields(SourceOptions)}


@dataclass(kw_only=True)
class ScoringOptions(SourceOptions):
    """On the commands that leave a model as it is."""

    correction: str | None = option(None, "The folder that debias wrote for a function, a URL or a sum.", USUAL)
    dtype: str | None = option(None, f"The backbone's type. {DEFAULT_DTYPE}", HARDWARE, choices=("auto", *DTYPES))
    use_cpu: bool = option(False, "Score on the CPU even where there is an accelerator.", HARDWARE)
    runtime: str = option(
        "torch", "openvino runs the backbone on a CPU. It needs the openvino extra.", HARDWARE, choices=RUNTIMES
    )

    @property
    def source_arguments(self) -> dict[str, Any]:
        # Imported here, as --help must not load torch.
        from card_hf.scoring.correction import read_corrections

        device = "cpu" if self.use_cpu else None
        # It is read here, as a server's replica may be on another machine.
        correction = None if self.correction is None else read_corrections(self.correction)
        own = {"dtype": self.dtype, "device": device, "runtime": self.runtime, "correction": correction}
        return super().source_arguments | own
