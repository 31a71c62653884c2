"""What the trainers of both stages share."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput

from card_hf.data.templates import complete_tokenizer
from card_hf.errors import InputError, is_out_of_memory, loading
from card_hf.model.modeling_card import is_trainable
from card_hf.reporting.model_card import write_model_card
from card_hf.training.batches import Batch, BatchedRows, Collator, already_collated
from card_hf.training.global_batch import FilledSampler
from card_hf.training.parts import Parts, default_budget
from card_hf.training.precision import widen_shards
from card_hf.training.sharding import stand_in, whole_state_dict

PREDICTIONS = "predictions"
# Some trackers refuse other characters.
NOT_IN_A_KEY = re.compile(r"\W+")


class CardTrainer(Trainer):
    """A `Trainer` whose loss is a sum of named terms over the batch of all processes. Every term is logged."""

    loss_is_scaled_for_ga = False
    model: Any
    processing_class: PreTrainedTokenizerBase | None
    columns: ClassVar[tuple[str, ...]]
    term_names: ClassVar[tuple[str, ...]]
    # Whose way of logging and evaluating this trainer adds to.
    base: type[Trainer] = Trainer
    # FSDP shards a model in place, where whoever goes on with it needs its parts whole.
    ends_unsharded = True
    # Whether the weights that learn become float32 once FSDP has sharded them.
    widens_shards = False
    max_batch_tokens: int | None = None
    _parts: Parts | None = None

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: PreTrainedTokenizerBase | None,
        data_collator: Collator | None = None,
        **kwargs: Any,
    ) -> None:
        self.collator = data_collator
        Trainer.__init__(
            self,
            model=model,
            args=own_arguments(args),
            data_collator=data_collator or already_collated,
            train_dataset=None if train_dataset is None else self.batched(train_dataset),
            eval_dataset=self.evaluation_rows(eval_dataset),
            processing_class=None if processing_class is None else complete_tokenizer(processing_class),
            **kwargs,
        )
        self.track_terms()

    def track_terms(self) -> None:
        # How versions before `loss_is_scaled_for_ga` learn that the loss is a mean.
        self.model_accepts_loss_kwargs = False
        self._terms: dict[bool, defaultdict[str, list[Tensor]]] = {True: defaultdict(list), False: defaultdict(list)}

    def loss_terms(self, model: nn.Module, batch: Batch, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the figures to log beside it. The entry `PREDICTIONS`, `[batch, ...]`, is for the metrics."""
        raise NotImplementedError

    def predictions(self, model: nn.Module, batch: Batch) -> Tensor:
        """That entry alone, for the rows of an audit."""
        raise NotImplementedError

    def learning_backbone(self) -> PreTrainedModel | None:
        """The one that is to read its batches in `Parts`."""
        return None

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        step = partial(self.plain_training_step, model, *args, **kwargs)
        if self._parts is None:
            return step()
        # Other processes would wait for this one, and earlier batches' gradients must not get half of this one's.
        can_repeat = self.args.world_size == 1 and all(weight.grad is None for weight in model.parameters())
        while True:
            try:
                with self._parts.step(self.learning_backbone()):
                    return step()
            except Exception as error:
                if not (is_out_of_memory(error) and can_repeat and self._parts.shrink()):
                    raise
            model.zero_grad()

    def plain_training_step(self, *args: Any, **kwargs: Any) -> Any:
        """It must be possible to repeat one that failed."""
        return super().training_step(*args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        # `Trainer` calls this after it has sharded the model, and before it loads a checkpoint.
        if self.widens_shards and self.accelerator.is_fsdp2:
            widen_shards(self.model)
        return super().create_scheduler(*args, **kwargs)

    def batched(self, dataset: Any) -> BatchedRows:
        return dataset if isinstance(dataset, BatchedRows) else BatchedRows(dataset, self.columns, self.collator)

    def evaluation_set(self, dataset: Any) -> Any:
        return self.batched(dataset)

    def evaluation_rows(self, dataset: Any) -> Any:
        if holds_several(dataset, self.columns):
            return {name: self.evaluation_rows(part) for name, part in dataset.items()}
        return dataset if dataset is None or isinstance(dataset, BatchedRows) else self.evaluation_set(dataset)

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        batch = dict(inputs)
        loss, terms = self.loss_terms(model, batch, batch.pop("is_real"))
        for name in (name for name in terms if name != PREDICTIONS):
            self._terms[model.training][name].append(terms[name].detach())
        return (loss, terms) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The labels are the surrogates in stage 1, and else 0: the place of the chosen side."""
        batch = send_to_device(inputs, self.args.device)
        with torch.no_grad(), self.compute_loss_context_manager():
            loss, terms = self.compute_loss(model, batch, return_outputs=True)
        if prediction_loss_only or PREDICTIONS not in terms:
            return loss, None, None
        return loss, terms[PREDICTIONS], batch.get("surrogates", torch.zeros_like(batch["is_real"], dtype=torch.long))

    def evaluation_loop(
        self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if audit := getattr(dataloader.dataset, "audit", None):
            with torch.no_grad():
                found = [
                    self.accelerator.gather_for_metrics(self.predictions(self.model, dict(batch))).float().cpu()
                    for batch in self.get_test_dataloader(audit.rows)
                ]
            for name, value in audit.figures(torch.cat(found)).items():
                output.metrics[f"{metric_key_prefix}_{NOT_IN_A_KEY.sub('_', name)}"] = value
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        evaluation = next((key.removesuffix("loss") for key in reversed(logs) if key.endswith("_loss")), "train_")
        training = evaluation == "train_"
        for name, values in self._terms[training].items():
            mean = torch.stack(values).mean().item()
            if not math.isfinite(mean):
                raise InputError(
                    f"The {name} term is {mean} at step {self.state.global_step}. Lower the learning rate."
                )
            logs[name if training else evaluation + name] = mean
        self._terms[training].clear()
        self.base.log(self, logs, start_time)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        whole = self.model
        is_whole = not any(isinstance(weight, DTensor) for weight in whole.parameters())
        self._parts = self._new_parts() if is_whole else self._parts
        needs_stand_in = self.ends_unsharded and self.accelerator.is_fsdp2 and is_whole
        with stand_in(whole) if needs_stand_in else nullcontext() as learner:
            if learner is not None:
                self.model = self.model_wrapped = self.callback_handler.model = learner
            output = super().train(*args, **kwargs)
            self._require_finite_weights()
        if learner is not None:
            self.model = self.model_wrapped = self.callback_handler.model = whole.to(self.args.device)
        return output

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        is_named = isinstance(self.eval_dataset, dict) and isinstance(eval_dataset, str)
        rows = eval_dataset if is_named else self.evaluation_rows(eval_dataset)
        metrics: dict[str, float] = self.base.evaluate(self, rows, *args, **kwargs)
        return metrics

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> PredictionOutput:
        output = super().predict(self.evaluation_rows(test_dataset), *args, **kwargs)
        self._terms[False].clear()
        return output

    def get_train_dataloader(self) -> DataLoader[Any]:
        if not isinstance(self.train_dataset, BatchedRows):
            return super().get_train_dataloader()
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return self._loader(self.train_dataset, self._train_batch_size, seed)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        if not isinstance(rows, BatchedRows):
            return super().get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(rows)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        if not isinstance(test_dataset, BatchedRows):
            return super().get_test_dataloader(test_dataset)
        return self._loader(test_dataset, self.args.eval_batch_size, None)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._require_finite_weights()
        is_checkpoint = _internal_call and output_dir is not None
        with whole_state_dict(self.accelerator) if self.is_fsdp_enabled and not is_checkpoint else nullcontext():
            super().save_model(output_dir, _internal_call)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        if self.processing_class is None and (source := self.model.name_or_path or self.model.config.backbone_name):
            with loading(source):
                self.processing_class = complete_tokenizer(AutoTokenizer.from_pretrained(source))
        return super().push_to_hub(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            write_model_card(
                self.args.output_dir, self.model, repo_id=self.hub_model_id, metrics=self.last_evaluation()
            )

    def last_evaluation(self) -> dict[str, float]:
        """The terms and the biases' figures, for a model card."""
        last: dict[str, float] = next((logs for logs in reversed(self.state.log_history) if "eval_loss" in logs), {})
        shown = (*self.term_names, "_shift", "_correlation", "_dependence")
        return {name: value for name, value in last.items() if name.endswith(shown)}

    def _new_parts(self) -> Parts | None:
        backbone, args = self.learning_backbone(), self.args
        # These take a model over in ways of their own.
        is_wrapped = (
            args.torch_compile or self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2)
        )
        if backbone is None or is_wrapped or not is_trainable(backbone):
            return None
        recomputes = args.activation_checkpointing or backbone.is_activation_checkpointing
        budget = self.max_batch_tokens or default_budget(backbone, args.device, recomputes=recomputes)
        return Parts(backbone, budget, in_step=self.is_fsdp_enabled)

    def _require_finite_weights(self) -> None:
        """The loss is checked only when it is logged, which spares a device sync on every step."""
        for name, weight in self.model.named_parameters():
            # The sum, as all processes must agree about a weight that they hold parts of.
            total = weight.detach().sum(dtype=torch.float32) if weight.requires_grad else torch.zeros(())
            if not (total.full_tensor() if isinstance(total, DTensor) else total).isfinite():
                raise InputError(f"{name} is not finite at step {self.state.global_step}. Lower the learning rate.")

    def _loader(self, rows: BatchedRows, batch_size: int, seed: int | None) -> DataLoader[Any]:
        args, processes = self.args, self.accelerator.num_processes
        fills = processes > 1 and not args.dataloader_drop_last
        loader = DataLoader(
            rows,
            batch_size,
            sampler=FilledSampler(len(rows), batch_size * processes if fills else 1, seed),
            collate_fn=already_collated,  # type: ignore[arg-type]
            # Workers would share the position in the file that holds the tokens.
            num_workers=0,
            pin_memory=args.dataloader_pin_memory,
            drop_last=args.dataloader_drop_last,
        )
        return self.accelerator.prepare(loader)


def own_arguments(args: TrainingArguments) -> TrainingArguments:
    args = copy.copy(args)
    # One process uses one GPU: `nn.DataParallel` would split the batch that the loss needs whole.
    args._n_gpu = min(args.n_gpu, 1)
    # Left at its default, this would warn on every epoch without an accelerator.
    args.dataloader_pin_memory &= args.device.type not in ("cpu", "mps")
    args.remove_unused_columns = False
    return args


def holds_several(dataset: Any, columns: tuple[str, ...]) -> bool:
    """A dict holds either columns or, as `Trainer` allows for evaluation, several named data sets."""
    return isinstance(dataset, Mapping) and dataset.keys().isdisjoint((*columns, "chosen", "prompt", "response"))
