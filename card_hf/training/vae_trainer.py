"""Stage 1: ELBO + HSIC."""

from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from card_hf.errors import InputError
from card_hf.features.tables import ROWS_FOR_STANDARDIZATION
from card_hf.model.modeling_card import is_trainable
from card_hf.scoring.tokens import map_batches
from card_hf.training.arguments import CardVAETrainingArguments
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.batches import Batch
from card_hf.training.global_batch import gather_rows
from card_hf.vae.hsic import hsic
from card_hf.vae.modeling import CardVAE

# A backbone that is trained whole would forget its pretraining at the rate that suits the new heads.
BACKBONE_RATE_SHARE = 0.02


class CardVAETrainer(CardTrainer):
    """Trains a `CardVAE` on

        reconstruction + kl_weight * KL(q(z | T) || p(z | S)) + hsic_weight * HSIC(z_c, S) + twin_weight * twin

    where HSIC is summed over the surrogates, and `twin` is the squared distance between the z_c of a text and of its
    edited twin, relative to z_c's variance. Reference: Ng et al., arXiv:2510.23751, section 4.

    A data set is a `datasets.Dataset`, a list of dicts or a dict of tensors, with the arguments of `CardVAE.forward` as
    columns: `surrogates`, and `features` or unpadded `input_ids`; `decoder_input_ids` for the token decoder; optionally
    `twin_features` or `twin_input_ids`. A new encoder takes its standardisation from the training rows.
    `peft_config` puts LoRA on the backbone. Give `features` beside the ids then, as the feature decoder's fixed target.
    A backbone that is unfrozen instead learns at a fiftieth of the learning rate.

    Example:
        >>> vae = CardVAE(CardVAEConfig(feature_size=6, bias_free_size=4, spurious_size=2))
        >>> rows = {"features": torch.randn(1000, 6), "surrogates": torch.randint(2, (1000, 1))}
        >>> CardVAETrainer(vae, CardVAETrainingArguments("stage1"), rows).train()
    """

    args: CardVAETrainingArguments
    columns = ("surrogates", "features", "input_ids", "decoder_input_ids", "twin_features", "twin_input_ids", "noise")
    term_names = ("reconstruction", "kl", "hsic", "twin")

    def __init__(
        self,
        model: CardVAE,
        args: CardVAETrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        peft_config: LoraConfig | None = None,
        **kwargs: Any,
    ) -> None:
        if peft_config is not None:
            model.add_lora(peft_config)
        args = args or CardVAETrainingArguments("card-vae")
        super().__init__(model, args, train_dataset, eval_dataset, processing_class, **kwargs)
        if self.train_dataset is not None:
            columns = set(self.train_dataset.columns)
            if "surrogates" not in columns or not columns & {"features", "input_ids"}:
                raise InputError("Stage 1 needs the column 'surrogates', and 'features' or 'input_ids'.")
            if model.config.lora is not None and "input_ids" not in columns:
                raise InputError("A backbone with LoRA needs the column 'input_ids'.")
            if not model.latent_encoder.standardize.mean.any():
                model.latent_encoder.standardize.fit(self._training_features())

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
        return loss, terms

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
        return map_batches(self.model.eval().features, self.train_dataset.column("input_ids", rows), self.model.device)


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
