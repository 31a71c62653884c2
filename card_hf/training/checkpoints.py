"""What a stage keeps under output_dir/runs, so that the same command continues an interrupted run."""

import hashlib
import json
import os
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate import PartialState
from huggingface_hub.constants import REPOCARD_NAME
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from card_hf.features.tables import ROWS_PER_CHUNK, save_atomically
from card_hf.training.batches import IndexedColumn

RUNS = "runs"
INPUTS = "inputs.sha256"
COMPLETE = "complete"
FINISHED = "finished.safetensors"
# Arguments that a rerun may change without changing the result.
INCIDENTAL = ("output_dir", "disable_tqdm", "report_to", "save_steps")
# Arguments that older checkpoints do not know. They count only when they are set.
OPTIONAL = ("decoded_batch_size", "encoder_rate_share")


def checkpoint_folder(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


class Checkpoints(TrainerCallback):
    """Marks each checkpoint once it is whole, and drops those that other data or settings left."""

    def __init__(self, trainer: Trainer) -> None:
        self.folder = Path(trainer.args.output_dir)
        if trainer.is_world_process_zero():
            self.folder.mkdir(parents=True, exist_ok=True)
            inputs, key = self.folder / INPUTS, _fingerprint(trainer)
            if not inputs.exists() or inputs.read_text() != key:
                _clear(self.folder)
                inputs.write_text(key)
        PartialState().wait_for_everyone()

    def last(self) -> str | None:
        """The newest one that is still whole."""
        folders = [marker.parent for marker in self.folder.glob(f"checkpoint-*/{COMPLETE}")]
        for folder in sorted(folders, key=lambda folder: -int(folder.name.rpartition("-")[2])):
            if (folder / TRAINER_STATE_NAME).exists() and all(map(_is_whole, folder.iterdir())):
                return str(folder)
        return None

    def load_finished(self, model: nn.Module) -> bool:
        if is_finished := _is_whole(self.folder / FINISHED):
            model.load_state_dict(load_file(self.folder / FINISHED), strict=False)
        return is_finished

    def save_finished(self, model: nn.Module) -> None:
        if PartialState().is_main_process:
            frozen = {name for name, part in model.named_parameters(remove_duplicate=False) if not part.requires_grad}
            distinct = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
            learned = {name: tensor for name, tensor in model.state_dict().items() if name in distinct - frozen}
            save_atomically(learned, self.folder / FINISHED)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # `Trainer` cannot resume from the last step, and `save_finished` follows at once.
        control.should_save &= state.global_step < state.max_steps

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        PartialState().wait_for_everyone()
        if state.is_world_process_zero:
            (checkpoint_folder(args, state) / COMPLETE).touch()


def remove_checkpoints(output_dir: Path) -> None:
    """Once the model is saved. Trackers' logs stay."""
    for inputs in list(output_dir.glob(f"{RUNS}/*/{INPUTS}")):
        _clear(inputs.parent)
        with suppress(OSError):
            inputs.parent.rmdir()
            inputs.parent.parent.rmdir()


def _is_whole(path: Path) -> bool:
    """A copy or a power failure can cut a file short after it was marked complete."""
    try:
        if path.suffix == ".safetensors":
            safe_open(path, framework="pt")
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
    except (SafetensorError, OSError, ValueError):
        return False
    return path.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(path)


def _clear(folder: Path) -> None:
    (folder / INPUTS).unlink(missing_ok=True)
    for name in (FINISHED, REPOCARD_NAME):
        (folder / name).unlink(missing_ok=True)
    for checkpoint in folder.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)


def _fingerprint(trainer: Trainer) -> str:
    """A digest of the arguments, the model's shape and every row."""
    settings = {name: value for name, value in trainer.args.to_dict().items() if name not in INCIDENTAL}
    settings = {name: value for name, value in settings.items() if name not in OPTIONAL or value is not None}
    described = [settings, trainer.args.world_size, trainer.model.config.to_dict()]
    described += ["sharded", os.environ.get("FSDP_STATE_DICT_TYPE")] if trainer.is_fsdp_enabled else []
    hashed = hashlib.sha256(json.dumps(described, default=str).encode())
    tables: dict[int, Any] = {}
    for rows in filter(None, (trainer.train_dataset, trainer.eval_dataset)):
        for column in rows.source.values():
            parts = (column.table, column.positions) if isinstance(column, IndexedColumn) else (column,)
            tables |= {id(part): part for part in parts}
    for table in tables.values():
        for part in table.split(ROWS_PER_CHUNK) if isinstance(table, Tensor) else table:
            hashed.update(part.contiguous().numpy().data)
    return hashed.hexdigest()
