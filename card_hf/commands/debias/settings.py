"""The settings of `debias`."""

from dataclasses import dataclass
from typing import Any

from card_hf.commands.fitting_settings import FittingOptions
from card_hf.errors import InputError
from card_hf.flags import DATA, DATA_SOURCES, MODEL_SOURCES, STRENGTH, USUAL, option
from card_hf.scoring.options import SourceOptions


@dataclass(kw_only=True)
class DebiasOptions(SourceOptions, FittingOptions):
    """Remove a bias from an existing reward model, with preference pairs or with no labels at all."""

    model: Any = option(None, f"{MODEL_SOURCES}, or a server's URL; repeatable.", USUAL, required=True, nargs="+")
    dataset: Any = option(None, f"Preference rows, or responses without labels: {DATA_SOURCES}.", USUAL, required=True)
    max_accuracy_drop: float | None = option(
        None, "The most accuracy on held-out pairs that the default strength may cost. Default: no limit.", STRENGTH
    )
    min_agreement: float | None = option(
        None, "Without labels: the share of held-out pairs that must keep their order. Default: no limit.", STRENGTH
    )
    budget: int | None = option(None, "The most texts that a function or a URL may score. Default: 4000.", USUAL)
    reward_column: str | None = option(
        None, "The rewards of a run's log. With budget 0 or length alone, they replace the calls.", DATA
    )
    reward_weights: list[float] = option([], "One for each model. Their weighted sum gets a correction.")

    def __post_init__(self) -> None:
        FittingOptions.__post_init__(self)
        if isinstance(self.model, list | tuple):
            self.model = self.model[0] if len(self.model) == 1 else list(self.model)
        for name in ("max_accuracy_drop", "min_agreement"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise InputError(f"{name} must be between 0 and 1, not {getattr(self, name)}.")
        if self.device_map is not None and (self.tunes_backbone or not self.keep_architecture):
            raise InputError("device_map needs tune head and keep_architecture. To tune a large model, use FSDP.")
