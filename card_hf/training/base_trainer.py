"""What the trainers of both stages share."""

import copy
import math
from collections import defaultdict
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from card_hf.errors import InputError, loading, writing
from card_hf.scoring.model_card import write_model_card
from card_hf.scoring.tokens import complete_tokenizer
from card_hf.training.batches import Batch, BatchedRows, already_collated
from card_hf.training.global_batch import FilledSampler


class CardTrainer(Trainer):
    """A `Trainer` whose loss is a sum of named terms over the batch of all processes. Every term is logged."""

    loss_is_scaled_for_ga = False
    processing_class: PreTrainedTokenizerBase | None
    columns: ClassVar[tuple[str, ...]]
    term_names: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: PreTrainedTokenizerBase | None,
        **kwargs: Any,
    ) -> None:
        args = copy.copy(args)
        # One process uses one GPU: `nn.DataParallel` would split the batch that the loss needs whole.
        args._n_gpu = min(args.n_gpu, 1)
        args.remove_unused_columns = False
        # Left at its default, this would warn on every epoch without an accelerator.
        args.dataloader_pin_memory &= args.device.type not in ("cpu", "mps")
        super().__init__(
            model=model,
            args=args,
            data_collator=already_collated,
            train_dataset=None if train_dataset is None else BatchedRows(train_dataset, self.columns),
            eval_dataset=self._batched(eval_dataset),
            processing_class=None if processing_class is None else complete_tokenizer(processing_class),
            **kwargs,
        )
        # How versions before `loss_is_scaled_for_ga` learn that the loss is a mean.
        self.model_accepts_loss_kwargs = False
        self._terms: dict[bool, defaultdict[str, list[Tensor]]] = {True: defaultdict(list), False: defaultdict(list)}

    def loss_terms(self, model: nn.Module, batch: Batch, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the figures to log beside it."""
        raise NotImplementedError

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        batch = dict(inputs)
        loss, terms = self.loss_terms(model, batch, batch.pop("is_real"))
        for name, value in terms.items():
            self._terms[model.training][name].append(value.detach())
        return (loss, terms) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, None, None]:
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, self._prepare_inputs(inputs)), None, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        evaluation = next((key.removesuffix("loss") for key in logs if key.endswith("_loss")), "train_")
        training = evaluation == "train_"
        for name, values in self._terms[training].items():
            mean = torch.stack(values).mean().item()
            if not math.isfinite(mean):
                raise InputError(
                    f"The {name} term is {mean} at step {self.state.global_step}. Lower the learning rate."
                )
            logs[name if training else evaluation + name] = mean
        self._terms[training].clear()
        super().log(logs, start_time)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        output = super().train(*args, **kwargs)
        self._require_finite_weights()
        return output

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        return super().evaluate(self._batched(eval_dataset), *args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        source = self.model.name_or_path or self.model.config.backbone_name
        if self.processing_class is None and source:
            with loading(source):
                self.processing_class = complete_tokenizer(AutoTokenizer.from_pretrained(source))
        return super().push_to_hub(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            last: dict[str, float] = next(
                (logs for logs in reversed(self.state.log_history) if "eval_loss" in logs), {}
            )
            metrics = {name: value for name, value in last.items() if name.removeprefix("eval_") in self.term_names}
            write_model_card(self.model.config, self.args.output_dir, self.hub_model_id, metrics)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._require_finite_weights()
        with writing(self.args.output_dir):
            super()._save_checkpoint(*args, **kwargs)

    def _require_finite_weights(self) -> None:
        """The loss is checked only when it is logged, which spares a device sync on every step."""
        for name, weight in self.model.named_parameters():
            # The sum, as all processes must agree about a weight that they hold parts of.
            total = weight.detach().sum(dtype=torch.float32) if weight.requires_grad else torch.zeros(())
            if not (total.full_tensor() if isinstance(total, DTensor) else total).isfinite():
                raise InputError(f"{name} is not finite at step {self.state.global_step}. Lower the learning rate.")

    def _batched(self, dataset: Any) -> Any:
        if dataset is None or isinstance(dataset, str | BatchedRows):
            return dataset
        # A dict holds either columns or, as `Trainer` allows for evaluation, several named data sets.
        if isinstance(dataset, dict) and dataset.keys().isdisjoint(self.columns):
            return {name: self._batched(part) for name, part in dataset.items()}
        return BatchedRows(dataset, self.columns)

    def _get_train_sampler(self, train_dataset: Any = None) -> FilledSampler:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return self._filled_sampler(self.train_dataset, self._train_batch_size, seed)

    def _get_eval_sampler(self, eval_dataset: Any) -> FilledSampler:
        return self._filled_sampler(eval_dataset, self.args.eval_batch_size, None)

    def _filled_sampler(self, dataset: BatchedRows, batch_size: int, seed: int | None) -> FilledSampler:
        processes = self.accelerator.num_processes
        fills = processes > 1 and not self.args.dataloader_drop_last
        return FilledSampler(len(dataset), batch_size * processes if fills else 1, seed)
