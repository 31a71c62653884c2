"""What all our trainers add to `Trainer`: logged terms, an audit in each evaluation, and a step that fits in memory."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import PreTrainedModel
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput

from card_hf.data.templates import complete_tokenizer
from card_hf.errors import InputError
from card_hf.reporting.model_card import write_model_card
from card_hf.scoring.batching import until_it_fits
from card_hf.training.parts import Parts
from card_hf.training.precision import learning_precision
from card_hf.training.publishing import PublishingTrainer
from card_hf.training.rows import Batch, Rows, already_collated, holds_several
from card_hf.training.sharding import ShardingTrainer
from card_hf.training.texts import name_of_model, tokenizer_for

# Some trackers refuse other characters.
NOT_IN_A_KEY = re.compile(r"\W+")


class CardTrainer(ShardingTrainer, PublishingTrainer):
    """Its loss is a mean over the batch, and a sum of named terms."""

    loss_is_scaled_for_ga = False
    processing_class: Any
    train_dataset: Any
    data_collator: Any
    term_names: ClassVar[tuple[str, ...]]
    max_batch_tokens: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # How versions before `loss_is_scaled_for_ga` learn that the loss is a mean.
        self.model_accepts_loss_kwargs = False
        self._terms: dict[bool, defaultdict[str, list[Tensor]]] = {True: defaultdict(list), False: defaultdict(list)}
        self._parts: Parts | None = None

    def predictions(self, model: nn.Module, batch: Batch) -> Tensor:
        """What `compute_metrics` and an audit get, `[batch, ...]`."""
        raise NotImplementedError

    def evaluation_set(self, dataset: Any) -> Any:
        """The rows for one data set that the user gives."""
        return dataset

    def learning_backbone(self) -> PreTrainedModel | None:
        return None

    def evaluation_rows(self, dataset: Any) -> Any:
        if holds_several(dataset):
            return {name: self.evaluation_rows(part) for name, part in dataset.items()}
        return dataset if dataset is None or isinstance(dataset, Rows) else self.evaluation_set(dataset)

    def track(self, terms: Mapping[str, Tensor]) -> None:
        for name, value in terms.items():
            self._terms[self.model.training][name].append(value.detach())

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        evaluation = next((key.removesuffix("loss") for key in reversed(logs) if key.endswith("_loss")), "train_")
        is_training = evaluation == "train_"
        for name, values in self._terms[is_training].items():
            mean = self.accelerator.reduce(torch.stack(values).mean(), "mean").item()
            if not math.isfinite(mean):
                raise self._diverged(f"The {name} term")
            logs[name if is_training else evaluation + name] = mean
        self._terms[is_training].clear()
        super().log(logs, start_time)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        backbone = self.learning_backbone()
        if not any(isinstance(weight, DTensor) for weight in self.model.parameters()):
            self._parts = Parts.for_trainer(self, backbone, self.max_batch_tokens)
        with ExitStack() as stack:
            if backbone is not None and self.ends_whole:
                precision = learning_precision(self.model, backbone.dtype, self.args.device)
                stack.enter_context(self.lending(backbone) if self.may_shard else precision)
            with self.in_own_state():
                output = super().train(*args, **kwargs)
        self._require_finite_weights()
        return output

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._parts is None:
            return super().training_step(model, *args, **kwargs)
        # Other processes would wait for this one, and earlier batches' gradients must not get half of this one's.
        can_repeat = self.args.world_size == 1 and all(weight.grad is None for weight in model.parameters())
        parts, step = self._parts, super().training_step

        def attempt() -> Any:
            if can_repeat:
                model.zero_grad()
            with parts.step(self.learning_backbone()):
                return step(model, *args, **kwargs)

        return until_it_fits(attempt, lambda: can_repeat and parts.shrink())

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        is_named = isinstance(self.eval_dataset, dict) and isinstance(eval_dataset, str)
        rows = eval_dataset if is_named else self.evaluation_rows(eval_dataset)
        with self.in_own_state():
            metrics: dict[str, float] = super().evaluate(rows, *args, **kwargs)
        return metrics

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> PredictionOutput:
        with self.in_own_state():
            output = super().predict(self.evaluation_rows(test_dataset), *args, **kwargs)
        self._terms[False].clear()
        return output

    def evaluation_loop(
        self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if audit := getattr(dataloader.dataset, "audit", None):
            for name, value in audit.figures(self.predictions_for(audit.rows, self.args.eval_batch_size)).items():
                output.metrics[f"{metric_key_prefix}_{NOT_IN_A_KEY.sub('_', name)}"] = value
        return output

    @torch.no_grad()
    def predictions_for(self, rows: Rows, batch_size: int) -> Tensor:
        with self.in_own_state():
            batches = self.accelerator.prepare(DataLoader(rows, batch_size, collate_fn=already_collated))
            found = [self.accelerator.gather_for_metrics(self.predictions(self.model.eval(), each)) for each in batches]
        return torch.cat(found).float().cpu()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._require_finite_weights()
        super().save_model(output_dir, _internal_call)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        # A model that learnt on ready features came without its tokenizer, which its users will need.
        if self.processing_class is None and name_of_model(self.model):
            self.processing_class = complete_tokenizer(tokenizer_for(self.model))
        return super().push_to_hub(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        self.write_card()

    def write_card(self, record: dict[str, Any] | None = None, reads: str | None = None) -> None:
        last: dict[str, float] = next((logs for logs in reversed(self.state.log_history) if "eval_loss" in logs), {})
        shown = (*self.term_names, "_shift", "_correlation", "_dependence")
        metrics = {name: value for name, value in last.items() if name.endswith(shown)}
        if self.is_world_process_zero():
            folder = self.args.output_dir
            write_model_card(folder, self.model, record, repo_id=self.hub_model_id, metrics=metrics, reads=reads)

    def _require_finite_weights(self) -> None:
        """The loss is checked only when it is logged, which spares a device sync on every step."""
        for name, weight in self.model.named_parameters():
            # The sum, as all processes must agree about a weight that they hold parts of.
            total = weight.detach().sum(dtype=torch.float32) if weight.requires_grad else torch.zeros(())
            if not (total.full_tensor() if isinstance(total, DTensor) else total).isfinite():
                raise self._diverged(name)

    def _diverged(self, name: str) -> InputError:
        return InputError(f"{name} is not finite at step {self.state.global_step}. Lower the learning rate.")
