"""Callbacks for the runs inside `train`."""

import math
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from card_hf.errors import writing
from card_hf.features.tables import save_atomically
from card_hf.training.checkpoints import checkpoint_folder

BEST = "best.safetensors"
SHOWN_TERMS = ("reconstruction", "hsic", "twin", "votes", "bradley_terry", "no_better", "squared_error")


class ProgressBar(TrainerCallback):
    """One bar on stderr. The stock callbacks print their logs to stdout, which is for results."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        hidden = args.disable_tqdm or not state.is_world_process_zero
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, desc=args.run_name, disable=hidden)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.update()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if terms := {name: value for name, value in kwargs["logs"].items() if name in SHOWN_TERMS}:
            self.bar.set_postfix(terms, refresh=False)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.close()


class KeepBest(TrainerCallback):
    """Ends training with the weights that had the lowest validation loss."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.lowest_loss = math.inf
        self.best: dict[str, Tensor] = {}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step:
            self.best = load_file(checkpoint_folder(args, state) / BEST)
            self.lowest_loss = min((logs.get("eval_loss", math.inf) for logs in state.log_history), default=math.inf)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            with writing(args.output_dir):
                save_atomically(self.best, checkpoint_folder(args, state) / BEST)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if kwargs["metrics"]["eval_loss"] < self.lowest_loss:
            self.lowest_loss = kwargs["metrics"]["eval_loss"]
            self.best = {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.module.load_state_dict(self.best)
