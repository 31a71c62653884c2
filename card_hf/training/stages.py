"""What the steps of `train` and `debias` are told."""

import os
from dataclasses import dataclass
from pathlib import Path

from card_hf.commands.train.settings import TrainOptions
from card_hf.training.methods import METHODS, Method


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    directory: Path | None
    overwrite: bool
    report_to: tuple[str, ...]
    push_to_hub: bool
    hub_model_id: str | None
    hub_private_repo: bool | None


@dataclass(frozen=True)
class RunSettings:
    options: TrainOptions
    method: Method
    directory: Path | None  # for the model, and for checkpoints and logs on the way

    @classmethod
    def of(cls, options: TrainOptions, output_dir: str | os.PathLike[str] | None = None) -> "RunSettings":
        return cls(options, METHODS[options.method], None if output_dir is None else Path(output_dir))

    @property
    def output(self) -> OutputSettings:
        return OutputSettings(
            directory=self.directory,
            overwrite=self.options.overwrite_output_dir,
            report_to=tuple(self.options.report_to or ()),
            push_to_hub=self.options.push_to_hub,
            hub_model_id=self.options.hub_model_id,
            hub_private_repo=self.options.hub_private_repo,
        )
