"""A command goes on from `Trainer`'s own checkpoints, if they are whole and come from the same inputs."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from card_hf.features.cache import fingerprint
from card_hf.features.tables import ROWS_PER_CHUNK
from card_hf.training.options import INCIDENTAL

SEAL = "seal.json"


def identity_of(*inputs: Any) -> str:
    """A digest of all that the `inputs` hold, however deep. Only the settings in `INCIDENTAL` are passed over."""
    hashed, seen = hashlib.sha256(version("card-hf").encode()), dict[int, Any]()

    def add(value: Any) -> None:
        if value is None or isinstance(value, str | bytes | int | float | slice | Path):
            hashed.update(f"{value!r},".encode())
        elif id(value) not in seen:
            # Several columns share one table, and a value that is kept cannot lend its id to another.
            seen[id(value)] = value
            if isinstance(value, Tensor):
                add(f"{value.dtype} {value.shape}")
                for part in torch.atleast_1d(value).split(ROWS_PER_CHUNK):
                    hashed.update(part.contiguous().numpy().tobytes())
            else:
                for part in _parts_of(value):
                    add(part)

    add(inputs)
    return hashed.hexdigest()


def _parts_of(value: Any) -> Any:
    if isinstance(value, nn.Module):
        learning = [name for name, weight in value.named_parameters() if weight.requires_grad]
        return [fingerprint(value, value.config, learning)]
    if isinstance(value, Mapping):
        return [item for item in value.items() if item[0] not in INCIDENTAL]
    if isinstance(value, Sequence):
        return value
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if callable(value) or not hasattr(value, "__dict__"):
        return [getattr(value, "__qualname__", None) or repr(value)]
    return [{name: part for name, part in vars(value).items() if not name.startswith("__")}]


class Seals(TrainerCallback):
    """Writes into each finished checkpoint the run's identity, and its files' sizes, as a copy can cut one short."""

    def __init__(self, folder: Path, identity: str) -> None:
        self.folder, self.identity = folder, identity

    def last(self) -> tuple[Path | None, bool]:
        """The newest checkpoint to go on from, and whether any were discarded."""
        every = sorted(self.folder.glob("checkpoint-*"), key=step_of)
        unusable = [each for each in every if _seal_in(each) != self._seal_for(each)]
        for checkpoint in unusable:
            shutil.rmtree(checkpoint)
        return next((each for each in reversed(every) if each not in unusable), None), bool(unusable)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A finished run that is resumed takes one more step, which changes nothing, as its learning rate is 0.
        if state.global_step > state.max_steps:
            control.should_save = control.should_evaluate = False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        PartialState().wait_for_everyone()
        if state.is_world_process_zero:
            checkpoint = self.folder / f"checkpoint-{state.global_step}"
            (checkpoint / SEAL).write_text(self._seal_for(checkpoint))

    def _seal_for(self, checkpoint: Path) -> str:
        files = sorted(path for path in checkpoint.rglob("*") if path.is_file() and path.name != SEAL)
        sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}
        return json.dumps({"identity": self.identity, "sizes": sizes})


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _seal_in(checkpoint: Path) -> str | None:
    return (checkpoint / SEAL).read_text() if (checkpoint / SEAL).exists() else None
