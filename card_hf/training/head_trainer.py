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
from card_hf.reporting.model_card import results_of
from card_hf.reporting.published import public_record, published
from card_hf.reporting.summary import Summary, kept_shares
from card_hf.training.amending import amend, check_amendable, rewards_from
from card_hf.training.arguments import checked_strength, for_a_head, for_whole_batches
from card_hf.training.comparisons import Comparisons, text_rows
from card_hf.training.objective import Objective
from card_hf.training.options import DEFAULT_STEPS
from card_hf.training.pair_trainer import PairTrainer
from card_hf.training.rows import Batch, Collator, Rows, Table, already_collated, first_row
from card_hf.training.texts import Featuriser, TrainingTexts, refuse_without_text, warn_of
from card_hf.training.verdict import NOTHING_HELD_OUT, verdict_on

COLUMNS = ("chosen_z_c", "rejected_z_c", "margin", "gap", "no_better")
PACE = ("learning_rate", "per_device_train_batch_size")


class HeadTrainer(PairTrainer):
    """What `CardRewardTrainer` is for a `CardRewardModel`. It has the same arguments.

    The backbone reads each text once, through the feature cache. With a `data_collator` it reads them in every step.
    """

    ruling: Ruling | None = None  # of the trusted pairs, once it has trained
    summary: Summary | None = None  # the verdict on the first `eval_dataset`, likewise
    num_tokens = 0  # of the labelled pairs that it has trained on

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
        args = for_whole_batches(args or TrainingArguments("card-reward"))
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
            processing_class, self.held_out = self.reader.tokenizer, eval_dataset
            rows = self._comparisons(strength, args.seed)
        self.objective = rows.objective if isinstance(rows, Comparisons) else Objective()
        # The defaults of `TrainingArguments` and `RewardConfig` suit a whole model. `Rows` come with their arguments.
        if rows and not isinstance(train_dataset, Rows):
            if all(getattr(args, name) == getattr(type(args), name) for name in PACE):
                args.learning_rate, args.per_device_train_batch_size = DEFAULT_STEPS["head"]
            args = for_a_head(args, len(rows))

        held_out = self.evaluation_rows(eval_dataset)
        super().__init__(model, args, already_collated, rows, held_out, processing_class, **kwargs)
        self.label_names = ["winner"]
        self.add_callback(self.objective)
        # Any figures describe the reward MLP that is about to change.
        if settings := (model.config.training_summary or {}).get("settings", {}) | self.recorded_settings():
            model.config.training_summary = public_record({"settings": settings})

    def table(self, examples: Sequence[Example]) -> Table:
        return self._table_of(self.reader.token_ids(examples))

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **_: Any) -> Any:
        loss, rewards = self.pair_loss(model, inputs)
        # TRL's metrics.
        self.track({"margin": (rewards[:, 0] - rewards[:, 1]).mean(), "mean_reward": rewards.mean()})
        if "tokens" in inputs and model.training:
            self.num_tokens += int(self.accelerator.reduce(inputs["tokens"].sum(), "sum"))
        return (loss, {"rewards": rewards}) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.num_tokens and "loss" in logs:
            logs["num_tokens"] = self.num_tokens
        super().log(logs, start_time)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Then centre and scale the rewards on the training pairs' own texts, and print the verdict."""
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
            self.train_dataset = self._comparisons(self.objective.strength, self.args.seed)
        if self.judged is not None:
            settings = {"strength": self.objective.strength} | self.recorded_settings()
            self.summary = verdict_on(self.judged, self._rewards_of, self.reader.scorer.describe(), settings)
        if self.summary is not None:
            record = self.model.config.training_summary or {}
            self.model.config.training_summary = public_record(
                record | {"results": results_of(published(self.summary))}
            )
        if self.texts is not None:
            self.accelerator.print(self.summary or NOTHING_HELD_OUT)
        return output

    def evaluation_set(self, dataset: Any) -> Any:
        is_ready = self.texts is None or "chosen_z_c" in first_row(dataset)
        return self._ready_rows(dataset) if is_ready else super().evaluation_set(dataset)

    def _comparisons(self, strength: float, seed: int) -> Comparisons:
        assert self.texts is not None
        token_ids, pairs = self.reader.token_ids(self.texts.corpus.examples), self.texts.corpus.train
        lengths = torch.tensor(list(map(len, token_ids)))
        tokens = lengths[pairs.chosen] + lengths[pairs.rejected]
        return Comparisons(self.texts.corpus, self._table_of(token_ids), strength, seed, self.collator, tokens=tokens)

    def _table_of(self, token_ids: Sequence[Tensor]) -> Table:
        return token_ids if self.collator else latents_of(self.model, self.reader.features(token_ids))

    def _rewards_of(self, examples: Sequence[Example]) -> Tensor:
        return rewards_from(self.model, self.reader.features_of(examples))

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
