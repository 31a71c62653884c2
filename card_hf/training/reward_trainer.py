"""Stage 2: Bradley-Terry on z_c."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import TrainOutput

from card_hf.errors import InputError
from card_hf.model.modeling_card import CardRewardModel
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.batches import Batch
from card_hf.training.objective import TERMS, reward_loss

ROWS_FOR_CALIBRATION = 16384


class CardRewardTrainer(CardTrainer):
    """Trains a `CardRewardModel`'s reward MLP on cached latents, then centres and scales its rewards.

    A data set is a `datasets.Dataset`, a list of dicts or a dict of tensors, with the columns `chosen_z_c` and
    `rejected_z_c`, as `model.encode(...).z_c` gives them, and optionally `margin`. With a column `gap`, the
    difference between the two rewards is regressed on it instead. A row where the column `no_better` is above 0 is
    no label: its rejected side is an edit of its chosen one, and costs that weight times how far it scores higher.

    Example:
        >>> rows = {"chosen_z_c": model.encode(**chosen).z_c, "rejected_z_c": model.encode(**rejected).z_c}
        >>> CardRewardTrainer(model, TrainingArguments("stage2", learning_rate=1e-3), rows).train()
    """

    columns = ("chosen_z_c", "rejected_z_c", "margin", "gap", "no_better")
    term_names = TERMS

    def __init__(
        self,
        model: CardRewardModel | nn.Module,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or TrainingArguments("card-reward", learning_rate=1e-3, per_device_train_batch_size=128)
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **kwargs)
        if self.train_dataset is not None and not {"chosen_z_c", "rejected_z_c"} <= set(self.train_dataset.columns):
            raise InputError(
                "Stage 2 needs the columns 'chosen_z_c' and 'rejected_z_c'. For texts, use card_hf.train or TRL's "
                "RewardTrainer."
            )

    def loss_terms(self, model: nn.Module, batch: Batch, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        rewards = model(z_c=torch.cat([batch["chosen_z_c"], batch["rejected_z_c"]])).logits[:, 0]
        chosen, rejected = rewards.chunk(2)
        return reward_loss(chosen, rejected, batch, is_real)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        if summary := self.model.config.training_summary:
            # They describe the reward MLP that is about to change.
            summary.pop("figures", None)
        output = super().train(*args, **kwargs)
        generator = torch.Generator().manual_seed(self.args.seed)
        rows = torch.randperm(len(self.train_dataset), generator=generator)[:ROWS_FOR_CALIBRATION].tolist()
        z_c = torch.cat([self.train_dataset.column(name, rows) for name in ("chosen_z_c", "rejected_z_c")])
        with torch.no_grad():
            self.model.calibrate(self.model.eval()(z_c=z_c.to(self.args.device)).logits)
        return output
