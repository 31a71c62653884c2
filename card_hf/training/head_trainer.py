"""Stage 2: the reward MLP of a CARD model learns on z_c."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import TrainOutput

from card_hf.biases.specs import SurrogateSpec
from card_hf.data.examples import Example
from card_hf.data.files import DataSource
from card_hf.errors import InputError, loading
from card_hf.evaluation.trusted import Ruling
from card_hf.features.tables import in_chunks, spaced_sample
from card_hf.flags import check_counts
from card_hf.model.modeling_card import CardRewardModel, is_trainable
from card_hf.reporting.published import public_record
from card_hf.reporting.summary import kept_shares
from card_hf.training.amending import amend, check_amendable
from card_hf.training.arguments import checked_strength, for_whole_batches
from card_hf.training.comparisons import Comparisons, text_rows
from card_hf.training.objective import Objective
from card_hf.training.pair_trainer import PairTrainer
from card_hf.training.rows import Batch, Collator, Rows, Table, already_collated, first_row
from card_hf.training.texts import Featuriser, TrainingTexts, refuse_without_text, warn_of

COLUMNS = ("chosen_z_c", "rejected_z_c", "margin", "gap", "no_better")
LEARNING_RATE, BATCH_SIZE = 1e-3, 128


class HeadTrainer(PairTrainer):
    """What `CardRewardTrainer` is for a `CardRewardModel`. It has the same arguments.

    The backbone reads each text once, through the feature cache. With a `data_collator` it reads them in every step.
    """

    ruling: Ruling | None = None  # of the trusted pairs, once it has trained

    def __init__(
        self,
        model: str | os.PathLike[str] | CardRewardModel,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        surrogate: SurrogateSpec | Sequence[SurrogateSpec] | None = None,
        rewrites: DataSource | None = None,
        strength: float = 1.0,
        max_batch_tokens: int | None = None,
        data_collator: Collator | None = None,
        **kwargs: Any,
    ) -> None:
        self.collator, self.max_batch_tokens, strength = data_collator, max_batch_tokens, checked_strength(strength)
        check_counts(self, "max_batch_tokens")
        args = args or TrainingArguments(
            "card-reward", learning_rate=LEARNING_RATE, per_device_train_batch_size=BATCH_SIZE
        )
        if not isinstance(model, CardRewardModel):
            with loading(model):
                model = CardRewardModel.from_pretrained(model, **getattr(args, "model_init_kwargs", None) or {})
        self.model = model.to(args.device)
        _refuse_more_than_the_head(model, kwargs.pop("peft_config", None), kwargs.pop("quantization_config", None))

        if train_dataset is None or "chosen_z_c" in first_row(train_dataset):
            refuse_without_text(surrogate, rewrites, kwargs)
            rows = train_dataset and self._ready_rows(train_dataset)
        else:
            self.texts = TrainingTexts.read(train_dataset, surrogate, rewrites, kwargs, args.data_seed)
            if self.texts.data.trusted:
                check_amendable(model)
            self.reader = Featuriser(model, processing_class, self.texts, max_batch_tokens)
            corpus, processing_class, self.held_out = self.texts.corpus, self.reader.tokenizer, eval_dataset
            rows = Comparisons(corpus, self.table(corpus.examples), strength, args.seed, data_collator)
        self.objective = rows.objective if isinstance(rows, Comparisons) else Objective()

        held_out = self.evaluation_rows(eval_dataset)
        super().__init__(model, for_whole_batches(args), already_collated, rows, held_out, processing_class, **kwargs)
        self.label_names = ["winner"]
        self.add_callback(self.objective)
        # Any figures describe the reward MLP that is about to change.
        if settings := (model.config.training_summary or {}).get("settings", {}) | self.recorded_settings():
            model.config.training_summary = public_record({"settings": settings})

    def table(self, examples: Sequence[Example]) -> Table:
        token_ids = self.reader.token_ids(examples)
        return token_ids if self.collator else latents_of(self.model, self.reader.features(token_ids))

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **_: Any) -> Any:
        loss, rewards = self.pair_loss(model, inputs)
        return (loss, {"rewards": rewards}) if return_outputs else loss

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Then centre and scale the rewards on the training pairs' own texts."""
        output, rows = super().train(*args, **kwargs), self.train_dataset
        count = 2 * len(rows)
        if isinstance(rows, Comparisons):
            own = spaced_sample(rows.pairs.examples())
            rows, count = text_rows(rows.table, own, self.collator), len(own)
        self.model.calibrate(self.predictions_for(rows, self.args.train_batch_size).flatten()[:count])
        if self.texts is not None and self.texts.data.trusted and self.objective.strength:
            self.ruling = amend(self.model, self.texts, self.reader.features_of, None)
            warn_of(kept_shares(self.ruling))
            # z_c has grown.
            self.eval_dataset = self.evaluation_rows(self.held_out)
            self.optimizer = self.lr_scheduler = None
            corpus, strength = self.texts.corpus, self.objective.strength
            self.train_dataset = Comparisons(
                corpus, self.table(corpus.examples), strength, self.args.seed, self.collator
            )
        return output

    def evaluation_set(self, dataset: Any) -> Any:
        is_ready = self.texts is None or "chosen_z_c" in first_row(dataset)
        return self._ready_rows(dataset) if is_ready else super().evaluation_set(dataset)

    def _ready_rows(self, dataset: Any) -> Rows:
        rows = Rows.of(dataset, COLUMNS, self.collator)
        if not {"chosen_z_c", "rejected_z_c"} <= rows.columns.keys():
            raise InputError("Stage 2 needs both of the columns 'chosen_z_c' and 'rejected_z_c'.")
        rows.columns.setdefault("winner", torch.zeros(len(rows)))
        return rows


def latents_of(model: CardRewardModel, features: Tensor) -> Tensor:
    """z_c, `[texts, bias_free_size]`."""
    return in_chunks(lambda chunk: model.encode(features=chunk).z_c, features, model.device)


def _refuse_more_than_the_head(model: CardRewardModel, *configs: Any) -> None:
    if any(configs) or is_trainable(model.backbone) or is_trainable(model.latent_encoder):
        raise InputError(
            "Stage 2 trains a CardRewardModel's reward MLP alone, as anything more would undo stage 1. Give "
            "peft_config to CardVAETrainer, or give this trainer the name of a stock model."
        )
