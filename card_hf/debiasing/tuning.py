"""`--tune lora` and `--tune full`: the backbone learns from stage 2's objective."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments, set_seed

from card_hf.commands.debias.settings import DebiasOptions
from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.data.spool import Spool
from card_hf.evaluation.controlled import bradley_terry_weights
from card_hf.model.backbones import blocks_of
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.training.arguments import BACKBONE_LENGTH, WARMUP_SHARE
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.batches import Batch
from card_hf.training.hinges import hinges_of
from card_hf.training.objective import TERMS, Objective, fit_offsets, reward_loss
from card_hf.training.parts import recomputes_layers
from card_hf.training.precision import learning_precision, scales_loss
from card_hf.training.pretrained import tuned_parts
from card_hf.training.runs import run, set_length, shared_arguments
from card_hf.training.stages import RunSettings
from card_hf.vae.lora import adapter_parameters, inject_lora, lora_settings, merge_lora

SHAPE_OPTIONS = ("tune", "tune_layers", "lora_r", "lora_alpha", "lora_target_modules", "gradient_checkpointing")


class TunableBackbone(nn.Module):
    """Holds only the weights that learn, so that a checkpoint does too. It gives rewards in `unit`s."""

    def __init__(self, scorer: ModelScorer, lora: LoraConfig | None, options: DebiasOptions, unit: float) -> None:
        super().__init__()
        backbone = scorer.model.requires_grad_(False).base_model
        self.scorer, self.unit = scorer, unit
        self.recomputes = recomputes_layers(backbone, options.gradient_checkpointing)
        shape = {name: getattr(options, name) for name in SHAPE_OPTIONS}
        self.config = PreTrainedConfig(tuning=shape | {"gradient_checkpointing": self.recomputes})
        if lora is not None:
            inject_lora(backbone, lora_settings(lora))
        weights = [weight for part in tuned_parts(backbone, options.tune_layers) for weight in part.parameters()]
        self.learning = nn.ParameterList(adapter_parameters(backbone) if lora else weights).requires_grad_()
        self._start = None if lora else self._stored()
        self._end: Sequence[Tensor] = ()
        if self.recomputes:
            backbone.activation_checkpointing_enable({"use_reentrant": False})
            # Or the backward pass would run through the frozen lower layers too.
            backbone.disable_input_require_grads()

    @property
    def unregistered(self) -> dict[str, nn.Module]:
        """What FSDP is to shard in place of `learning`."""
        return {"source": self.scorer.model}

    @property
    def _no_split_modules(self) -> set[str]:
        return blocks_of(self.scorer.model)

    def _stored(self) -> Sequence[Tensor]:
        return Spool(weight.detach().to("cpu", copy=True) for weight in self.learning)

    def train(self, mode: bool = True) -> "TunableBackbone":
        # Dropout stays off, or twins would differ by its noise. Only layers that recompute need to know.
        for module in self.scorer.model.modules():
            if getattr(module, "gradient_checkpointing", False) and module is not self.scorer.model:
                module.training = mode
        return super().train(mode)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # In one call, so that the two sides share their prompt.
        ids, mask = (
            pad_sequence([*batch[f"chosen_{name}"], *batch[f"rejected_{name}"]], batch_first=True)
            for name in ("input_ids", "attention_mask")
        )
        chosen, rejected = (self.scorer.rewards(ids, mask) / self.unit).chunk(2)
        return chosen, rejected

    @torch.no_grad()
    def set_strength(self, strength: float) -> None:
        """Keep this share of what was learnt."""
        if self._start is None:
            for module in self.scorer.model.modules():
                if isinstance(module, LoraLayer):
                    module.set_scale("default", strength)
            return
        self._end = self._end or self._stored()
        for weight, start, end in zip(self.learning, self._start, self._end, strict=True):
            weight.copy_(start.lerp(end, strength))

    def finish(self, strength: float) -> list[nn.Parameter]:
        """Leave a plain model at this strength, and return the weights that were changed."""
        self.set_strength(strength)
        backbone = self.scorer.model.base_model
        changed = list(self.learning)
        if self._start is None:
            changed = [module.get_base_layer().weight for module in backbone.modules() if isinstance(module, LoraLayer)]
            merge_lora(backbone)
        if self.recomputes:
            backbone.activation_checkpointing_disable()
        self.scorer.model.eval().requires_grad_(False)
        return changed


class BackboneTrainer(CardTrainer):
    columns = ("chosen_input_ids", "rejected_input_ids", "margin", "gap", "no_better")
    term_names = TERMS

    def learning_backbone(self) -> PreTrainedModel:
        return self.model.scorer.model.base_model

    def loss_terms(self, model: nn.Module, batch: Batch, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        chosen, rejected = model(batch)
        return reward_loss(chosen, rejected, batch, is_real)


def tune_backbone(
    scorer: ModelScorer,
    token_ids: Sequence[Tensor],
    source: Tensor,
    corpus: Corpus,
    lora: LoraConfig | None,
    settings: RunSettings,
) -> TunableBackbone:
    """Train `scorer`'s backbone in place, at full strength, on all but the validation texts."""
    options, dtype = cast(DebiasOptions, settings.options), scorer.model.base_model.dtype
    rows, unit = _rows(token_ids, source, corpus.within(corpus.folds != VALIDATION))
    set_seed(options.seed)
    model = TunableBackbone(scorer, lora, options, unit)
    with (
        shared_arguments("tuning", settings, has_backbone=True) as shared,
        learning_precision(scorer.model, dtype, scorer.device),
    ):
        args = TrainingArguments(
            **shared | {"ddp_find_unused_parameters": True},
            learning_rate=options.learning_rate,
            per_device_train_batch_size=options.per_device_train_batch_size,
            weight_decay=options.weight_decay or 0.0,
            warmup_steps=WARMUP_SHARE,
            fp16=scales_loss(dtype, scorer.device),
        )
        set_length(args, options.max_steps, len(rows["margin"]), BACKBONE_LENGTH)
        tuned: TunableBackbone = run(BackboneTrainer(model, args, rows, None, None), options.max_batch_tokens)
    return tuned.eval()


def _rows(token_ids: Sequence[Tensor], source: Tensor, corpus: Corpus) -> tuple[dict[str, Any], float]:
    """The pairs without what neutral edits can strip, and the named biases' edits. With one logit's reward.

    Without labels, each pair is to keep the source's margin, and the unit is its standard deviation.
    """
    pairs, edits = corpus.stripped_pairs(), corpus.edits.where(lambda each: each.surrogate not in corpus.held)
    pairs = pairs.select(pairs.chosen != pairs.rejected)
    spread = float(source[corpus.stripped[: corpus.own_texts]].std(correction=0)) or 1.0
    margins = (source[pairs.chosen] - source[pairs.rejected]) / spread
    if not corpus.has_labels:
        rows = Objective("tuning", pairs, None, hinges_of(edits, edits.surrogates)).columns(token_ids, "input_ids")
        return rows | {"gap": nn.functional.pad(margins.float(), (0, len(rows["margin"]) - len(pairs)))}, spread
    named = [each for each in corpus.without_twins if each.name not in corpus.held]
    offsets = fit_offsets(named, pairs, edits) if named else None
    objective = Objective("tuning", pairs, offsets, hinges_of(edits, edits.surrogates, named))
    # A source's rewards need not be log-odds of these labels.
    logits_per_spread = max(float(bradley_terry_weights(margins[:, None].numpy())[0]), 1.0)
    return objective.columns(token_ids, "input_ids"), spread / logits_per_spread
