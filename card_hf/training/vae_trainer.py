"""Stage 1: ELBO + HSIC."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from card_hf.biases.specs import SurrogateSpec
from card_hf.data.examples import Example
from card_hf.data.files import DataSource
from card_hf.data.spool import Selection
from card_hf.errors import InputError
from card_hf.flags import check_counts
from card_hf.model.modeling_card import is_trainable
from card_hf.reporting.published import public_record
from card_hf.scoring.card_scorer import default_dtype
from card_hf.training import vae_setup
from card_hf.training.arguments import (
    FROM_SCRATCH,
    REFINING,
    CardVAETrainingArguments,
    checked_strength,
    completed,
    for_whole_batches,
)
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.global_batch import gathered
from card_hf.training.methods import METHODS
from card_hf.training.rows import Audit, Batch, Collator, Rows, Table, already_collated, first_row
from card_hf.training.texts import Featuriser, TrainingTexts
from card_hf.vae.hsic import hsic
from card_hf.vae.modeling import CardVAE

COLUMNS = ("surrogates", "features", "input_ids", "decoder_input_ids", "twin_features", "twin_input_ids", "noise")
# A backbone that is trained whole would forget its pretraining at the rate that suits the new heads.
BACKBONE_RATE_SHARE = 0.02


class CardVAETrainer(CardTrainer):
    """Trains a `CardVAE` on

        reconstruction + kl_weight * KL(q(z | T) || p(z | S)) + hsic_weight * HSIC(z_c, S) + twin_weight * twin

    where HSIC is summed over the surrogates, and `twin` is the squared distance between the z_c of a text and of its
    edited twin, relative to z_c's variance. Reference: Ng et al., arXiv:2510.23751, section 4.

    Args:
        model: A backbone's name or folder, or a `CardVAE`.
        args: `CardVAETrainingArguments`, or plain `TrainingArguments`.
        train_dataset, eval_dataset: With `surrogate`, text in any layout that `card_hf.train` reads, labelled or not. A
            frozen backbone reads it once, through the feature cache. Without `surrogate`, the arguments of
            `CardVAE.forward` as columns: `surrogates`, and `features` or unpadded `input_ids`; `decoder_input_ids` for
            the token decoder; optionally `twin_features` or `twin_input_ids`.
        peft_config: LoRA for the backbone. With columns of ids, give `features` too, as the decoder's fixed target. A
            backbone that is unfrozen instead learns at a fiftieth of the learning rate.
        surrogate, trusted, unlabeled, rewrites: As for `card_hf.train`, whose keywords for columns and `cache_dir`
            work too.
        strength: From 0, for no debiasing, to 1. It multiplies the last two terms, and what the linear start erases.
        bias_free_size, spurious_size: The widths of z_c and z_s, for a model that is given by name.
        starts_linearly: Whether an untrained linear model starts from the linear solution. Default: on text.
        max_batch_tokens: The most tokens that the backbone reads at once. HSIC still sees the whole batch.

    Example:
        >>> trainer = CardVAETrainer("org/backbone", CardVAETrainingArguments("stage1"), rows, surrogate="length")
        >>> trainer.train()
        >>> model = trainer.model.to_reward_model()
    """

    args: CardVAETrainingArguments
    term_names = ("reconstruction", "kl", "hsic", "twin")
    texts: TrainingTexts | None = None  # unless the rows came as tensors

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
        starts_linearly: bool | None = None,
        max_batch_tokens: int | None = None,
        data_collator: Collator | None = None,
        **kwargs: Any,
    ) -> None:
        self.strength, self.collator, self.max_batch_tokens = (
            checked_strength(strength),
            data_collator,
            max_batch_tokens,
        )
        check_counts(self, "max_batch_tokens")
        args = for_whole_batches(completed(args or CardVAETrainingArguments("card-vae"), CardVAETrainingArguments))
        sizes = {"bias_free_size": bias_free_size, "spurious_size": spurious_size}
        if surrogate is not None or rewrites is not None:
            reading: dict[str, Any] = {"unlabeled": unlabeled, "needs_labels": False}
            self.texts = TrainingTexts.read(train_dataset, surrogate, rewrites, kwargs, args.data_seed, **reading)
            self.texts = self.texts.for_stage_one()

        vae, processing_class = self._vae_for(model, processing_class, sizes, args)
        if self.texts is not None:
            # Before LoRA joins the backbone, as the cache knows a backbone by its weights.
            self.reader = Featuriser(vae, processing_class, self.texts, max_batch_tokens)
            processing_class = self.reader.tokenizer
        if peft_config is not None:
            vae.add_lora(peft_config)
        self.model, rows = vae, None
        if self.texts is not None:
            tables = self._tables(vae_setup.stage_one_texts(self.texts.corpus), needs_features=True)
            rows = vae_setup.stage_one_rows(self.texts.corpus, tables, data_collator)
        elif train_dataset is not None:
            rows = self._ready_rows(train_dataset)

        is_linear = vae.config.encoder_type == "linear" and vae.config.language_model_config is None
        starts_linearly = is_linear and (self.texts is not None if starts_linearly is None else starts_linearly)
        if rows is not None and args.max_steps < 0 and args.num_train_epochs < 0:
            length = REFINING if starts_linearly and not is_trainable(vae.backbone) else FROM_SCRATCH
            args.max_steps = length.steps(len(rows), args.per_device_train_batch_size, args.gradient_accumulation_steps)
        if rows is not None and not vae.is_started:
            vae_setup.start_encoder(vae, rows, strength if starts_linearly else None)
        super().__init__(
            vae, args, already_collated, rows, self.evaluation_rows(eval_dataset), processing_class, **kwargs
        )
        self.label_names, vae.tokenizer = ["surrogates"], processing_class or vae.tokenizer

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **_: Any) -> Any:
        args, config = self.args, self.model.config
        outputs = model(**inputs, decoded=args.decoded_batch_size)
        reconstruction, kl = outputs.reconstruction, outputs.kl
        if args.normalize_elbo:
            token_mask = inputs.get("decoder_attention_mask")
            observed = config.feature_size if token_mask is None else token_mask[: len(kl)].sum(1).clamp(min=1)
            reconstruction, kl = reconstruction / observed, kl / config.latent_size

        z_c = gathered(outputs.z_c if args.hsic_on_means else outputs.sampled_z_c)
        surrogates = gathered(inputs["surrogates"]).view(len(z_c), -1).split(config.surrogate_sizes, 1)
        dependence = hsic(z_c, surrogates, normalized=args.normalize_hsic).sum()
        terms = {"reconstruction": reconstruction.mean(), "kl": kl.mean(), "hsic": dependence}
        penalty = args.hsic_weight * dependence
        if outputs.twin_z_c is not None:
            terms["twin"] = twin_distance(gathered(outputs.z_c), gathered(outputs.twin_z_c))
            penalty = penalty + args.twin_weight * terms["twin"]

        self.track(terms)
        loss = terms["reconstruction"] + args.kl_weight * terms["kl"] + self.strength * penalty
        return (loss, {"z_c": outputs.z_c}) if return_outputs else loss

    def predictions(self, model: nn.Module, batch: Batch) -> Tensor:
        z_c: Tensor = model(**batch).z_c
        return z_c

    def learning_backbone(self) -> PreTrainedModel | None:
        return self.model.backbone if is_trainable(self.model.backbone) else None

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer: torch.optim.Optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.model.config.lora is None and is_trainable(self.model.backbone):
            _slow_down(optimizer, self.model.backbone, BACKBONE_RATE_SHARE)
        if is_new and self.args.encoder_rate_share is not None:
            _slow_down(optimizer, self.model.latent_encoder.bias_free, self.args.encoder_rate_share)
        return optimizer

    def evaluation_set(self, dataset: Any) -> Any:
        if self.texts is None or "surrogates" in first_row(dataset):
            return self._ready_rows(dataset)
        texts = self.texts.with_validation(dataset, needs_labels=False)
        own = texts.corpus.validation.examples()
        tables = self._tables(Selection(texts.corpus.examples, own.tolist()))
        audit = Audit(Rows(self._tables(texts.audited.examples)), partial(vae_setup.latent_figures, texts.audited))
        return Rows({"surrogates": texts.corpus.values()[own], **tables}, self.collator, audit)

    def _vae_for(
        self, model: Any, tokenizer: Any, sizes: dict[str, Any], args: TrainingArguments
    ) -> tuple[CardVAE, PreTrainedTokenizerBase | None]:
        """The user's own, or a new one as `card_hf.train` would make it."""
        widths = self.texts and vae_setup.surrogate_sizes(self.texts.corpus)
        if not isinstance(model, CardVAE):
            model, tokenizer = vae_setup.load_backbone(model, tokenizer, default_dtype(args.device))
        if not isinstance(model, CardVAE):
            model = vae_setup.new_vae(model, METHODS["card"], args.seed, surrogate_sizes=widths, **sizes)
        elif any(sizes.values()):
            raise InputError("A CardVAE has its sizes already. Give them to CardVAE.from_backbone.")
        if self.texts is not None and widths is not None:
            model.expect_surrogates(widths)
            names = [each.name for each in self.texts.corpus.surrogates]
            model.head_seed, model.config.training_summary = (
                args.seed,
                public_record({"settings": {"surrogates": names}}),
            )
        return model.to(args.device), tokenizer

    def _tables(self, examples: Sequence[Example], *, needs_features: bool = False) -> dict[str, Table]:
        """A backbone that learns reads tokens. Its features from before are then the decoder's target."""
        token_ids, learns = self.reader.token_ids(examples), is_trainable(self.model.backbone)
        tables: dict[str, Table] = {"input_ids": token_ids} if learns else {}
        if needs_features or not learns:
            tables["features"] = self.reader.features(token_ids)
        if (decoder := self.model.config.language_model_config) is not None:
            tables["decoder_input_ids"] = vae_setup.decoder_ids(self.reader, examples, decoder.name_or_path)
        return tables

    def _ready_rows(self, dataset: Any) -> Rows:
        rows = Rows.of(dataset, COLUMNS, self.collator)
        if "surrogates" not in rows.columns or rows.columns.keys().isdisjoint(("features", "input_ids")):
            raise InputError(
                "Stage 1 needs text and a surrogate, such as surrogate='length', or else the column 'surrogates' with "
                "'features' or 'input_ids'."
            )
        if self.model.config.lora is not None and "input_ids" not in rows.columns:
            raise InputError("A backbone with LoRA needs the column 'input_ids'.")
        return rows


def twin_distance(z_c: Tensor, twin_z_c: Tensor) -> Tensor:
    """Mean squared distance, `[batch, width]` each, over their variance: shrinking z_c gains nothing."""
    spread = torch.cat([z_c, twin_z_c]).var(0).mean()
    return (z_c - twin_z_c).square().mean() / spread.clamp(min=1e-12)


def _slow_down(optimizer: torch.optim.Optimizer, module: nn.Module, share: float) -> None:
    own = set(module.parameters())
    for group in list(optimizer.param_groups):
        slow = [weight for weight in group["params"] if weight in own]
        group["params"] = [weight for weight in group["params"] if weight not in own]
        optimizer.add_param_group(group | {"params": slow, "lr": share * group["lr"]})
