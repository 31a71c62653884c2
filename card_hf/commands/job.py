"""The steps that `train` and `debias` share: starting, reading the data, and recording their settings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from importlib.metadata import version
from typing import Any

import torch

from card_hf.biases.specs import columns_of, parse_request
from card_hf.commands.destination import Destination
from card_hf.commands.fitting_settings import FittingOptions
from card_hf.commands.labelling import check_to_label
from card_hf.data.preferences import Preferences, read_preferences
from card_hf.model.backbones import loading_whole
from card_hf.training.options import INCIDENTAL
from card_hf.training.runs import Runs
from card_hf.training.sharding import accelerate_state, join_processes, without_hub_kernels
from card_hf.training.texts import DataWarning

ALWAYS_RECORDED = ("method", "tune", "seed", "data_seed")


@dataclass(frozen=True)
class Job:
    options: Any
    device: torch.device
    destination: Destination
    runs: Runs

    @property
    def sources(self) -> dict[str, Any]:
        flags = ("dataset", "eval_dataset", "unlabeled", "rewrites", "trusted")
        return {flag: getattr(self.options, flag) for flag in flags}

    def read(self, *, needs_labels: bool) -> Preferences:
        dataset, held_out, unlabeled, rewrites, trusted = self.sources.values()
        reserved = columns_of(parse_request(self.options.surrogate)[0])
        reading: dict[str, Any] = {"needs_labels": needs_labels, "reserved": reserved, "trusted": trusted}
        return read_preferences(dataset, held_out, unlabeled, self.options, rewrites=rewrites, **reading)

    def recorded(self, dtype: torch.dtype) -> dict[str, Any]:
        """For the summary and the model card: the settings that were changed and can change the result."""
        defaults = type(self.options)()
        given = {
            each.name: getattr(self.options, each.name) for each in fields(defaults) if each.name not in INCIDENTAL
        }
        kept = {name: own for name, own in given.items() if name in ALWAYS_RECORDED or own != getattr(defaults, name)}
        return kept | {"dtype": str(dtype).removeprefix("torch."), "version": version("card-hf")}


@contextmanager
def started(options: FittingOptions) -> Iterator[Job]:
    """Join the other processes, and hold the output folder for the length of the job."""
    check_to_label(options.to_label, options.output_dir)
    with accelerate_state({}), loading_whole(), without_hub_kernels():
        device = join_processes(options.use_cpu, options.ddp_timeout)
        destination = Destination(options, options.output_dir)
        runs = Runs(options, destination.directory)
        # What a trainer would warn of is in the summary.
        with destination.claimed(), warnings.catch_warnings(action="ignore", category=DataWarning):
            yield Job(options, device, destination, runs)
            runs.remove_checkpoints()
