"""Bradley-Terry without the surrogates: stage 2 on z_c, or a stock classifier that learns whole."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import datasets
import torch
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput, get_last_checkpoint
from trl import RewardConfig, RewardTrainer

from card_hf.biases.specs import SurrogateSpec, as_specs
from card_hf.data.files import DataSource
from card_hf.errors import InputError
from card_hf.features.cache import FeatureCache
from card_hf.features.extractor import guarded
from card_hf.flags import check_counts
from card_hf.model.modeling_card import CardRewardModel, is_trainable
from card_hf.reporting.model_card import write_model_card
from card_hf.scoring.batching import limit_batches
from card_hf.training import classifiers
from card_hf.training.arguments import completed
from card_hf.training.base_trainer import PREDICTIONS, CardTrainer, holds_several, own_arguments
from card_hf.training.batches import Batch, BatchedRows
from card_hf.training.global_batch import gather_rows
from card_hf.training.latent_pairs import LatentPairs
from card_hf.training.objective import TERMS, reward_loss
from card_hf.training.reward_rows import ClassifierRows, HeadRows, RewardRows
from card_hf.training.running_terms import RunningTerms
from card_hf.training.strength import check_strength
from card_hf.training.texts import READING_OPTIONS, TrainingTexts, first_row, reading_options

ROWS_FOR_CALIBRATION = 16384
# The offset takes what the labels pay for a surrogate, so a light penalty is enough, and a heavier one adds noise.
HSIC_WEIGHT = 0.3
NOT_FOR_THE_MODEL = ("is_real", "margin", "gap", "no_better", "first", "second", "values")


class CardRewardTrainer(CardTrainer, RewardTrainer):
    """TRL's `RewardTrainer`, for a reward that does not pay for the surrogates. It takes the same keywords.

    The loss is Bradley-Terry with an offset, plus a hinge on each edit: `objective.py` has the formula.

    Args:
        model: A name or a stock classifier, which learns whole or through `peft_config`, and stays a stock classifier.
            Its loss also has HSIC between the reward and each surrogate without neutral edits. Without a surrogate it
            is `RewardTrainer`'s. Or a `CardRewardModel`: its reward MLP learns, and is then centred and scaled.
        args: A `RewardConfig`, or plain `TrainingArguments`.
        train_dataset, eval_dataset: Pairs of texts, in any layout that `card_hf.train` reads. An evaluation logs each
            bias's shift. A `CardRewardModel` also takes the columns `chosen_z_c` and `rejected_z_c`, and optionally
            `margin`. With a column `gap`, the difference between the two rewards is regressed on it instead. A row
            whose `no_better` is above 0 is no label: it costs that weight times the lead of its rejected side.
        surrogate, rewrites: As for `card_hf.train`, whose keywords for columns and `cache_dir` work here too.
        strength: From 0, for no debiasing, to 1.
        max_batch_tokens: The most tokens that the backbone reads at once. It changes the memory, and not the loss.

    Example:
        >>> trainer = CardRewardTrainer("org/chat-model", RewardConfig("rm"), train_dataset=rows, surrogate="padding")
        >>> trainer.train()
    """

    columns = ("chosen_z_c", "rejected_z_c", "margin", "gap", "no_better")
    term_names = (*TERMS, "hsic")

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        surrogate: SurrogateSpec | Sequence[SurrogateSpec] | None = None,
        rewrites: DataSource | None = None,
        strength: float = 1.0,
        peft_config: PeftConfig | None = None,
        max_batch_tokens: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.strength, self.max_batch_tokens = check_strength(strength), max_batch_tokens
        check_counts(self, "max_batch_tokens")
        self.texts: TrainingTexts | None = None
        self.rows: RewardRows | None = None
        self.latents: LatentPairs | None = None
        self.running: RunningTerms | None = None
        specs = () if surrogate is None else as_specs(surrogate)
        is_told_more = bool(specs) or rewrites is not None or not kwargs.keys().isdisjoint(READING_OPTIONS)
        model, columns = classifiers.card_model_or_name(model, args), first_row(train_dataset)
        has_latents = isinstance(train_dataset, LatentPairs) or "chosen_z_c" in columns
        has_tokens = not columns.keys().isdisjoint(classifiers.TOKENISED)
        if is_told_more and (has_latents or has_tokens or train_dataset is None):
            raise InputError("A surrogate is measured on text, so train_dataset must hold the texts themselves.")
        self.is_stage_two = has_latents or (isinstance(model, CardRewardModel) and not has_tokens)
        args = completed(args or self._default_arguments(model), RewardConfig, pad_to_multiple_of=None)
        options = reading_options(kwargs, args.data_seed)

        if not has_latents and (train_dataset is not None or not self.is_stage_two):
            processing_class = processing_class or classifiers.tokenizer_of(model, args)
            if isinstance(train_dataset, TrainingTexts):
                self.texts = train_dataset
            elif self.is_stage_two or is_told_more or not classifiers.suits_trl(train_dataset, processing_class, args):
                self.texts = TrainingTexts.read(train_dataset, specs, options, rewrites=rewrites)
            if self.texts is not None and eval_dataset is not None and not holds_several(eval_dataset, self.columns):
                self.texts = eval_dataset = self.texts.with_validation(eval_dataset)
        given = train_dataset, eval_dataset, processing_class
        if self.is_stage_two:
            self._init_stage_two(model, args, *given, peft_config, kwargs)
        else:
            self._init_classifier(model, args, *given, peft_config, kwargs)

    def _default_arguments(self, model: Any) -> TrainingArguments:
        if self.is_stage_two:
            return TrainingArguments("card-reward", learning_rate=1e-3, per_device_train_batch_size=128)
        return classifiers.default_arguments(model)

    def _init_stage_two(
        self, model: Any, args: Any, rows: Any, held_out: Any, tokenizer: Any, peft_config: Any, kwargs: dict[str, Any]
    ) -> None:
        reads_text = self.texts is not None
        is_unfrozen = reads_text and (is_trainable(model.backbone) or is_trainable(model.latent_encoder))
        if peft_config is not None or kwargs.pop("quantization_config", None) is not None or is_unfrozen:
            raise InputError(
                "Stage 2 trains a CardRewardModel's reward MLP alone, as anything more would undo stage 1. Give "
                "peft_config to CardVAETrainer, or give this trainer the name of a stock model."
            )
        if isinstance(rows, LatentPairs):
            self.latents, rows, held_out = rows, rows.training(), rows.validation()
        elif self.texts is not None:
            cache, collator = FeatureCache(self.texts.options.cache_dir), kwargs.get("data_collator")
            limit_batches(model.require_backbone(), self.max_batch_tokens)
            self.rows = HeadRows(model.to(args.device), tokenizer, self.strength, cache, collator)
            rows, self.latents = self.rows.training(self.texts.corpus), self.rows.pairs
        CardTrainer.__init__(self, model, args, rows, held_out, tokenizer, **kwargs)
        if self.texts is not None:
            guarded(model, tokenizer)
            earlier = (model.config.training_summary or {}).get("settings", {})
            model.config.training_summary = {"settings": earlier | self._settings()}
        elif self.train_dataset is not None and "rejected_z_c" not in self.train_dataset.columns:
            raise InputError("Stage 2 needs both of the columns 'chosen_z_c' and 'rejected_z_c'.")

    def _init_classifier(
        self, model: Any, args: Any, rows: Any, held_out: Any, tokenizer: Any, peft_config: Any, kwargs: dict[str, Any]
    ) -> None:
        self.ends_unsharded, texts = False, self.texts
        if texts is None:
            self.base, data = RewardTrainer, {"train_dataset": rows, "eval_dataset": held_out}
        else:
            # TRL sets the model and the tokenizer up, which the rows then need.
            args, peft_config = own_arguments(args), classifiers.with_head(peft_config)
            placeholder = datasets.Dataset.from_list([dict.fromkeys(classifiers.TOKENISED[:2], (0,))])
            data = {"train_dataset": placeholder, "eval_dataset": None if held_out is None else placeholder}
        with classifiers.quietly(is_on=texts is not None):
            RewardTrainer.__init__(
                self, model, args, processing_class=tokenizer, peft_config=peft_config, **data, **kwargs
            )
        self.track_terms()
        if texts is None:
            return
        scorer = classifiers.scorer_for(self.model, self.processing_class, texts.corpus)
        self.rows = ClassifierRows(scorer, self.strength, args.max_length, self.data_collator)
        self.train_dataset, self.eval_dataset = self.rows.training(texts.corpus), self.evaluation_rows(held_out)
        if self.strength and texts.corpus.surrogates:
            self.running = RunningTerms.of(texts.corpus)
            self.add_callback(self.running)

    def evaluation_set(self, dataset: Any) -> Any:
        if self.base is RewardTrainer:
            return dataset
        if self.rows is None or self.texts is None or "chosen_z_c" in first_row(dataset):
            return self.batched(dataset)
        return self.rows.evaluation(
            dataset if isinstance(dataset, TrainingTexts) else self.texts.with_validation(dataset)
        )

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        return (RewardTrainer if self.base is RewardTrainer else CardTrainer).compute_loss(self, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return (RewardTrainer if self.base is RewardTrainer else CardTrainer).prediction_step(self, *args, **kwargs)

    def learning_backbone(self) -> PreTrainedModel | None:
        if not isinstance(self.rows, ClassifierRows):
            return None
        return (self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model).base_model

    def plain_training_step(self, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self.running is None else self.running.undone_on_failure():
            return (Trainer if self.is_stage_two else RewardTrainer).training_step(self, *args, **kwargs)

    def predictions(self, model: nn.Module, batch: Batch) -> Tensor:
        """The two rewards of each comparison, `[comparisons, 2]`."""
        if "chosen_z_c" in batch:
            outputs = model(z_c=torch.cat([batch["chosen_z_c"], batch["rejected_z_c"]]))
        else:
            outputs = model(**{name: batch[name] for name in batch if name not in NOT_FOR_THE_MODEL}, use_cache=False)
        rewards = outputs.logits.float().view(-1)
        return torch.stack(
            (rewards[batch["first"]], rewards[batch["second"]]) if "first" in batch else rewards.chunk(2), 1
        )

    def loss_terms(self, model: nn.Module, batch: Batch, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        rewards = self.predictions(model, batch)
        running, pairs = self.running if "values" in batch else None, len(batch.get("values", ()))
        if running is not None:
            offsets = nn.functional.pad(running.offsets(batch["values"]), (0, len(rewards) - pairs))
            batch["margin"] = batch["margin"] - self.strength * offsets
        loss, terms = reward_loss(rewards[:, 0], rewards[:, 1], batch, is_real)
        if coefficient := self.args.center_rewards_coefficient:
            is_label = is_real & (batch["no_better"] == 0) if "no_better" in batch else is_real
            loss = loss + coefficient * (rewards.sum(1).square() * is_label).sum() / is_label.sum().clamp(min=1)
        if running is not None and model.training:
            sides, values = gather_rows(is_real[:pairs], rewards[:pairs], batch["values"])
            running.refit(sides[:, 0] - sides[:, 1], values)
            if running.penalised:
                terms["hsic"] = running.dependence(sides.flatten(), values.flatten(0, 1))
                loss = loss + self.strength * HSIC_WEIGHT * terms["hsic"]
        return loss, terms | {PREDICTIONS: rewards}

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        checkpoint = resume_from_checkpoint
        if self.running and (folder := get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint):
            self.running.load(folder)
        if self.is_stage_two and (summary := self.model.config.training_summary):
            # They describe the reward MLP that is about to change.
            summary.pop("results", None)
        output = super().train(checkpoint, *args, **kwargs)
        if self.latents is not None:
            self.latents.calibrate(self.model.score)
        elif self.is_stage_two:
            self._calibrate_on(self.train_dataset)
        return output

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.rows, ClassifierRows) and self.args.should_save:
            classifiers.save_record(Path(output_dir or self.args.output_dir), self.rows.scorer, self._settings())
        super().save_model(output_dir, *args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.base is RewardTrainer:
            RewardTrainer.create_model_card(self, *args, **kwargs)
        elif isinstance(self.rows, ClassifierRows) and self.is_world_process_zero():
            summary, scorer = {"settings": self._settings()}, self.rows.scorer
            folder, metrics = Path(self.args.output_dir), self.last_evaluation()
            write_model_card(
                folder, scorer.model, summary, repo_id=self.hub_model_id, metrics=metrics, reads=scorer.describe()
            )
        elif isinstance(self.model, PreTrainedModel) and self.is_stage_two:
            super().create_model_card()

    def _settings(self) -> dict[str, Any]:
        names = [each.name for each in self.texts.surrogates] if self.texts else []
        return {"surrogates": names, "strength": self.strength} if names else {}

    def _calibrate_on(self, latents: BatchedRows) -> None:
        generator = torch.Generator().manual_seed(self.args.seed)
        rows = torch.randperm(len(latents), generator=generator)[:ROWS_FOR_CALIBRATION].tolist()
        z_c = torch.cat([latents.column(name, rows) for name in ("chosen_z_c", "rejected_z_c")])
        with torch.no_grad():
            self.model.calibrate(self.model.eval()(z_c=z_c.to(self.args.device)).logits)
