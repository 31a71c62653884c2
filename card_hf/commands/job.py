"""The steps that `train` and `debias` share: starting, and reading the data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from card_hf.biases.specs import columns_of
from card_hf.biases.surrogate import Surrogate
from card_hf.commands.destination import Destination
from card_hf.commands.train.settings import TrainOptions
from card_hf.data.files import DataSource
from card_hf.data.preferences import Preferences, read_preferences
from card_hf.training.runs import join_processes, without_hub_kernels
from card_hf.training.sharding import check_launch_config
from card_hf.training.stages import RunSettings

RECORDED = ("method", "seed", "data_seed", "dtype", "tune", "use_peft", "learning_rate", "per_device_train_batch_size")


@dataclass(frozen=True)
class Job:
    run: RunSettings
    device: torch.device
    destination: Destination
    sources: Mapping[str, DataSource | None]  # by flag: dataset, eval_dataset, unlabeled and rewrites

    @property
    def options(self) -> Any:
        return self.run.options

    def read(self, surrogates: Sequence[Surrogate], *, needs_labels: bool) -> Preferences:
        dataset, evaluation, unlabeled, rewrites = self.sources.values()
        assert dataset is not None
        return read_preferences(
            dataset,
            evaluation,
            unlabeled,
            self.options,
            needs_labels=needs_labels,
            reserved=columns_of(surrogates),
            rewrites=rewrites,
        )

    def recorded(self, dtype: torch.dtype) -> dict[str, Any]:
        """The settings for the summary and the model card."""
        return {name: getattr(self.options, name) for name in RECORDED} | {"dtype": str(dtype).removeprefix("torch.")}


@contextmanager
def started(
    options: TrainOptions, output_dir: str | os.PathLike[str] | None, **sources: DataSource | None
) -> Iterator[Job]:
    """Join the other processes, and hold the output folder for the length of the job."""
    run = RunSettings.of(options, output_dir)
    check_launch_config(tunes_backbone=options.tunes_backbone)
    device = join_processes(options.use_cpu, options.ddp_timeout)
    destination = Destination(run.output)
    with destination.claimed(), without_hub_kernels():
        yield Job(run, device, destination, sources)
