"""Stage 1: ELBO + HSIC."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import TrainOutput

from card_hf.biases.specs import SurrogateSpec
from card_hf.data.files import DataSource
from card_hf.errors import InputError
from card_hf.features.tables import ROWS_FOR_STANDARDIZATION
from card_hf.flags import check_counts
from card_hf.model.modeling_card import is_trainable
from card_hf.scoring.batching import limit_batches
from card_hf.scoring.tokens import map_batches
from card_hf.training.arguments import (
    LENGTH,
    WARMUP_SHARE,
    CardVAETrainingArguments,
    Default,
    completed,
    steps_for,
    without_defaults,
)
from card_hf.training.base_trainer import PREDICTIONS, CardTrainer, holds_several
from card_hf.training.batches import Audit, Batch, BatchedRows, IndexedColumn
from card_hf.training.global_batch import gather_rows
from card_hf.training.methods import METHODS
from card_hf.training.strength import Strength, check_strength
from card_hf.training.texts import TrainingTexts, first_row, reading_options
from card_hf.training.vae_source import TextSource, new_vae
from card_hf.training.vae_start import FeaturisedCorpus, latent_figures, start_linearly
from card_hf.vae import linear_start
from card_hf.vae.hsic import hsic
from card_hf.vae.modeling import CardVAE

# A backbone that is trained whole would forget its pretraining at the rate that suits the new heads.
BACKBONE_RATE_SHARE = 0.02
# Epochs, and the fewest steps, for a VAE that only refines its linear start.
REFINING_LENGTH = (1, 60)


class CardVAETrainer(CardTrainer):
    """Trains a `CardVAE` on

        reconstruction + kl_weight * KL(q(z | T) || p(z | S)) + hsic_weight * HSIC(z_c, S) + twin_weight * twin

    where HSIC is summed over the surrogates, and `twin` is the squared distance between the z_c of a text and of its
    edited twin, relative to z_c's variance. Reference: Ng et al., arXiv:2510.23751, section 4.

    Args:
        model: A backbone's name or folder, or a `CardVAE`. On text, an untrained one starts from the linear solution.
        args: `CardVAETrainingArguments`, or plain `TrainingArguments`.
        train_dataset, eval_dataset: With `surrogate`, text in any layout that `card_hf.train` reads, labelled or not. A
            frozen backbone reads it once, through the feature cache. Without `surrogate`, the arguments of
            `CardVAE.forward` as columns: `surrogates`, and `features` or unpadded `input_ids`; `decoder_input_ids` for
            the token decoder; optionally `twin_features` or `twin_input_ids`.
        peft_config: LoRA for the backbone. With columns of ids, give `features` too, as the decoder's fixed target. A
            backbone that is unfrozen instead learns at a fiftieth of the learning rate.
        surrogate, unlabeled, rewrites: As for `card_hf.train`, whose keywords for columns and `cache_dir` work too.
        strength: From 0, for no debiasing, to 1.
        bias_free_size, spurious_size: The widths of z_c and z_s, for a model that is given by name.
        starts_linearly: False keeps an untrained model's weights as they are.
        max_batch_tokens: The most tokens that the backbone reads at once. HSIC still sees the whole batch.

    Example:
        >>> trainer = CardVAETrainer("org/backbone", CardVAETrainingArguments("stage1"), rows, surrogate="length")
        >>> trainer.train()
        >>> model = trainer.model.to_reward_model()
    """

    args: CardVAETrainingArguments
    columns = ("surrogates", "features", "input_ids", "decoder_input_ids", "twin_features", "twin_input_ids", "noise")
    term_names = ("reconstruction", "kl", "hsic", "twin")

    def __init__(
        self,
        model: str | os.PathLike[str] | CardVAE,
        args: TrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        peft_config: LoraConfig | None = None,
        surrogate: SurrogateSpec | Sequence[SurrogateSpec] | None = None,
        unlabeled: DataSource | None = None,
        rewrites: DataSource | None = None,
        strength: float = 1.0,
        bias_free_size: int | None = None,
        spurious_size: int | None = None,
        starts_linearly: bool = True,
        max_batch_tokens: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.max_batch_tokens = max_batch_tokens
        check_counts(self, "max_batch_tokens")
        args = completed(args or CardVAETrainingArguments("card-vae"), CardVAETrainingArguments)
        sizes = {"bias_free_size": bias_free_size, "spurious_size": spurious_size}
        self.strength = Strength(check_strength(strength), is_adjustable=False)
        self.start: linear_start.LinearSolution | None = None
        self.source: TextSource | None = None
        if surrogate is not None or rewrites is not None:
            options = reading_options(kwargs, args.data_seed)
            more = {"unlabeled": unlabeled, "rewrites": rewrites}
            texts = TrainingTexts.read(train_dataset, surrogate or (), options, needs_labels=False, **more)
            if eval_dataset is not None and not holds_several(eval_dataset, self.columns):
                texts = eval_dataset = texts.with_validation(eval_dataset, needs_labels=False)
            self.source = TextSource(model, processing_class, texts, args.device)
            limit_batches(self.source.reader.require_backbone(), max_batch_tokens)
            train_dataset, processing_class = self.source.featurised(texts.corpus), self.source.tokenizer
            vae = self.source.vae_for(train_dataset, sizes, args.seed)
        else:
            _require_columns(train_dataset)
            vae = model if isinstance(model, CardVAE) else new_vae(model, processing_class, sizes)
        if peft_config is not None:
            vae.add_lora(peft_config)
        self.reads_tokens = is_trainable(vae.backbone)
        if isinstance(train_dataset, FeaturisedCorpus):
            self._prepare(vae, args, train_dataset, starts_linearly=starts_linearly)
            train_dataset = train_dataset.columns(reads_tokens=self.reads_tokens)
        without_defaults(args)
        args.hsic_weight *= self.strength.penalty_share
        args.twin_weight *= self.strength.penalty_share
        super().__init__(vae, args, train_dataset, eval_dataset, processing_class, **kwargs)
        vae.tokenizer = self.processing_class or vae.tokenizer
        if self.train_dataset is not None:
            if vae.config.lora is not None and "input_ids" not in self.train_dataset.columns:
                raise InputError("A backbone with LoRA needs the column 'input_ids'.")
            if not vae.is_started:
                vae.latent_encoder.standardize.fit(self._training_features())

    def _prepare(
        self, vae: CardVAE, args: TrainingArguments, given: FeaturisedCorpus, *, starts_linearly: bool
    ) -> None:
        """Start the model, and settle the arguments that the user left open."""
        is_linear = vae.config.encoder_type == "linear" and vae.config.language_model_config is None
        starts_linearly &= is_linear and not vae.is_started
        self.strength = Strength(self.strength.value, is_adjustable=starts_linearly and not self.reads_tokens)
        if starts_linearly:
            self.start = start_linearly(vae, given, erases=self.strength.penalty_share > 0)
        for name, value in {**METHODS["card"].vae_arguments, "warmup_steps": WARMUP_SHARE}.items():
            if isinstance(getattr(args, name), Default):
                setattr(args, name, value)
        if args.max_steps < 0 and isinstance(args.num_train_epochs, Default):
            length = REFINING_LENGTH if self.strength.is_adjustable else LENGTH
            args.max_steps = steps_for(args, len(given.corpus.stage_one), length)

    def evaluation_set(self, dataset: Any) -> Any:
        if self.source is None or "surrogates" in first_row(dataset):
            return self.batched(dataset)
        texts = dataset
        if not isinstance(dataset, TrainingTexts):
            texts = self.source.texts.with_validation(dataset, needs_labels=False)
        given, audited = map(self.source.featurised, (texts.corpus, texts.audited))
        rows = self.batched(given.columns(reads_tokens=self.reads_tokens, rows=texts.corpus.validation.examples()))
        name, table = (
            ("input_ids", audited.texts.token_ids) if self.reads_tokens else ("features", audited.texts.features)
        )
        every = BatchedRows({name: IndexedColumn(table, torch.arange(len(table)))}, [name])
        rows.audit = Audit(every, partial(latent_figures, texts.audited))
        return rows

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        output = super().train(*args, **kwargs)
        if self.start is not None:
            linear_start.weaken(self.model.latent_encoder, self.start, self.strength.encoder_share)
        return output

    def learning_backbone(self) -> PreTrainedModel | None:
        return self.model.backbone

    def predictions(self, model: nn.Module, batch: Batch) -> Tensor:
        """z_c, `[batch, bias_free_size]`."""
        z_c: Tensor = model(**{name: values for name, values in batch.items() if name != "is_real"}).z_c
        return z_c

    def loss_terms(self, model: nn.Module, batch: Batch, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        args, config = self.args, self.model.config
        decoded = args.decoded_batch_size
        outputs = model(**batch, decoded=decoded)
        reconstruction, kl = outputs.reconstruction, outputs.kl
        if args.normalize_elbo:
            token_mask = batch.get("decoder_attention_mask")
            observed = config.feature_size if token_mask is None else token_mask[:decoded].sum(1).clamp(min=1)
            reconstruction, kl = reconstruction / observed, kl / config.latent_size
        penalised = outputs.z_c if args.hsic_on_means else outputs.sampled_z_c
        reconstruction, kl = gather_rows(is_real[:decoded], reconstruction, kl)
        penalised, surrogates = gather_rows(is_real, penalised, batch["surrogates"].view(len(is_real), -1))

        dependence = hsic(penalised, surrogates.split(config.surrogate_sizes, 1), normalized=args.normalize_hsic)
        terms = {"reconstruction": reconstruction.mean(), "kl": kl.mean(), "hsic": dependence.sum()}
        loss = terms["reconstruction"] + args.kl_weight * terms["kl"] + args.hsic_weight * terms["hsic"]
        if outputs.twin_z_c is not None:
            terms["twin"] = twin_distance(*gather_rows(is_real, outputs.z_c, outputs.twin_z_c))
            loss = loss + args.twin_weight * terms["twin"]
        return loss, terms | {PREDICTIONS: outputs.z_c}

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer: torch.optim.Optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.model.config.lora is None and is_trainable(self.model.backbone):
            _slow_down(optimizer, self.model.backbone, BACKBONE_RATE_SHARE)
        if is_new and self.args.encoder_rate_share is not None:
            _slow_down(optimizer, self.model.latent_encoder.bias_free, self.args.encoder_rate_share)
        return optimizer

    def _training_features(self) -> Tensor:
        generator = torch.Generator().manual_seed(self.args.seed)
        rows = torch.randperm(len(self.train_dataset), generator=generator)[:ROWS_FOR_STANDARDIZATION].tolist()
        if "features" in self.train_dataset.columns:
            return self.train_dataset.column("features", rows)
        model, token_ids = self.model.eval(), self.train_dataset.column("input_ids", rows)
        return map_batches(model.features, token_ids, model.device, model.backbone)


def _require_columns(dataset: Any) -> None:
    columns = first_row(dataset).keys()
    is_ready = "surrogates" in columns and not columns.isdisjoint(("features", "input_ids"))
    if not is_ready and dataset is not None and not isinstance(dataset, FeaturisedCorpus):
        raise InputError(
            "Stage 1 needs text and a surrogate, such as surrogate='length', or else the column 'surrogates' with "
            "'features' or 'input_ids'."
        )


def _slow_down(optimizer: torch.optim.Optimizer, module: nn.Module, share: float) -> None:
    own = set(module.parameters())
    for group in list(optimizer.param_groups):
        slow = [weight for weight in group["params"] if weight in own]
        group["params"] = [weight for weight in group["params"] if weight not in own]
        optimizer.add_param_group(group | {"params": slow, "lr": share * group["lr"]})


def twin_distance(z_c: Tensor, twin_z_c: Tensor) -> Tensor:
    """Mean squared distance, `[batch, width]` each, over their variance: shrinking z_c gains nothing."""
    spread = torch.cat([z_c, twin_z_c]).var(0).mean()
    return (z_c - twin_z_c).square().mean() / spread.clamp(min=1e-12)
