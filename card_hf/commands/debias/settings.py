"""The settings of `debias`."""

from dataclasses import dataclass
from typing import Any

from card_hf.commands.fitting_settings import FittingOptions
from card_hf.errors import InputError
from card_hf.flags import DATA_SOURCES, STRENGTH, USUAL, option
from card_hf.scoring.options import SourceOptions


@dataclass(kw_only=True)
class DebiasOptions(SourceOptions, FittingOptions):
    """Remove a bias from an existing reward model, with preference pairs or with no labels at all."""

    model: Any = option(None, "Id or folder of a reward model or an adapter.", USUAL, required=True)
    dataset: Any = option(None, f"Preference rows, or responses without labels: {DATA_SOURCES}.", USUAL, required=True)
    max_accuracy_drop: float | None = option(
        None, "The most accuracy on held-out pairs that the default strength may cost. Default: no limit.", STRENGTH
    )
    min_agreement: float | None = option(
        None, "Without labels: the share of held-out pairs that must keep their order. Default: no limit.", STRENGTH
    )

    def __post_init__(self) -> None:
        FittingOptions.__post_init__(self)
        for name in ("max_accuracy_drop", "min_agreement"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise InputError(f"{name} must be between 0 and 1, not {getattr(self, name)}.")
        if self.device_map is not None and (self.tunes_backbone or not self.keep_architecture):
            raise InputError("device_map needs tune head and keep_architecture. To tune a large model, use FSDP.")
