"""`--tune lora` and `--tune full`: teach the backbone the source's own scores, corrected for the surrogates."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from sklearn.linear_model import LinearRegression
from torch import Tensor, nn
from transformers import PreTrainedConfig, TrainingArguments, set_seed

from card_hf.biases.groups.swaps import SWAPPED
from card_hf.biases.surrogate import EditKind
from card_hf.corpus.corpus import Corpus
from card_hf.corpus.edits import swap_limits
from card_hf.data.spool import Spool
from card_hf.model.backbones import blocks_of
from card_hf.options.stages import RunSettings
from card_hf.options.train import TrainOptions
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.batches import Batch, IndexedColumn
from card_hf.training.global_batch import gather_rows
from card_hf.training.precision import learning_precision, scales_loss
from card_hf.training.runs import run, set_length, shared_arguments
from card_hf.vae.lora import adapter_parameters, inject_lora, lora_settings, merge_lora

STRENGTHS = (0.25, 0.5, 0.75, 1.0)
LENGTH = (1, 120)  # epochs, and the fewest steps
# What the second text of a row is to the first.
OTHER_SIDE, NEUTRAL_TWIN, NO_BETTER_TWIN = range(3)


class TunableBackbone(nn.Module):
    """Holds only the weights that learn, so that a checkpoint does too. Its rewards are in the source's spread."""

    def __init__(self, scorer: ModelScorer, lora: LoraConfig | None, options: TrainOptions, spread: float) -> None:
        super().__init__()
        self.scorer, self.spread, self.recomputes = scorer, spread, options.gradient_checkpointing
        self.config = PreTrainedConfig(
            tuning={
                "uses_lora": options.use_peft,
                "lora_rank": options.lora_r,
                "lora_alpha": options.lora_alpha,
                "lora_targets": options.lora_target_modules,
                "gradient_checkpointing": self.recomputes,
            }
        )
        scorer.model.requires_grad_(False)
        backbone = scorer.model.base_model
        if lora is not None:
            inject_lora(backbone, lora_settings(lora))
        self.learning = nn.ParameterList(
            adapter_parameters(backbone) if lora else backbone.parameters()
        ).requires_grad_()
        self._start = None if lora else self._stored()
        self._end: Sequence[Tensor] = ()
        if self.recomputes:
            backbone.gradient_checkpointing_enable({"use_reentrant": False})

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
        first, second = (
            self.scorer.rewards(batch[f"{side}_input_ids"], batch[f"{side}_attention_mask"]) / self.spread
            for side in ("first", "second")
        )
        return first, second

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
            backbone.gradient_checkpointing_disable()
        self.scorer.model.eval().requires_grad_(False)
        return changed


class DistillationTrainer(CardTrainer):
    """Squared error to the corrected scores, plus the shift of neutral edits and the gain of "no better" ones."""

    columns = ("first_input_ids", "second_input_ids", "targets", "relation")
    term_names = ("squared_error", "twin")

    def loss_terms(self, model: nn.Module, batch: Batch, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        first, second, targets, relation = gather_rows(is_real, *model(batch), batch["targets"], batch["relation"])
        errors = (first - targets[:, 0]).square() + (relation != NO_BETTER_TWIN) * (second - targets[:, 1]).square()
        shifts = (relation == NEUTRAL_TWIN) * (second - first).abs() + (relation == NO_BETTER_TWIN) * (
            second - first
        ).relu()
        terms = {"squared_error": errors.mean() / 2, "twin": shifts.mean()}
        return terms["squared_error"] + terms["twin"], terms


def corrected_scores(source: Tensor, corpus: Corpus, mask: Tensor) -> Tensor:
    """Each text's source score with its neutral edits undone, and averaged over the groups that it is swapped to.

    For surrogates without neutral edits, the scores' linear fit on them is taken away.
    """
    swaps = corpus.within(mask).edits.where(lambda each: each.is_swap and each.name.startswith(SWAPPED))
    limits, shifts, versions = swap_limits(swaps, source), torch.zeros_like(source), torch.ones_like(source)
    for kind, each in swaps.by_type().items():
        own, limit = source[each.edited] - source[each.original], limits[kind.surrogate]
        shifts.index_add_(0, each.original, own.clamp(-limit, limit))
        versions.index_add_(0, each.original, torch.ones_like(own))
    scores = source[corpus.stripped] + shifts / versions
    if corpus.without_twins:
        texts, values = corpus.own(mask), torch.cat([each.values for each in corpus.without_twins], dim=1).double()
        values, pairs = values[corpus.stripped] - values[texts].mean(0), corpus.within(mask).pairs
        inputs, outputs = (
            torch.cat([column[texts] - column[texts].mean(0), column[pairs.chosen] - column[pairs.rejected]])
            for column in (values, scores)
        )
        scores = scores - values @ torch.from_numpy(LinearRegression(fit_intercept=False).fit(inputs, outputs).coef_)
    return scores


def tune_backbone(
    scorer: ModelScorer,
    token_ids: Sequence[Tensor],
    source: Tensor,
    corpus: Corpus,
    mask: Tensor,
    lora: LoraConfig | None,
    settings: RunSettings,
) -> TunableBackbone:
    """Train `scorer`'s backbone in place, at full strength, on the examples in `mask`."""
    spread = float(source[corpus.own(mask)].std(correction=0)) or 1.0
    rows = _rows(token_ids, corrected_scores(source, corpus, mask) / spread, corpus, mask)
    set_seed(settings.options.seed)
    model = TunableBackbone(scorer, lora, settings.options, spread)
    dtype = scorer.model.base_model.dtype
    with (
        shared_arguments("tuning", settings, has_backbone=True) as shared,
        learning_precision(scorer.model, dtype, scorer.device),
    ):
        args = TrainingArguments(
            **shared | {"ddp_find_unused_parameters": True},
            learning_rate=settings.options.learning_rate,
            per_device_train_batch_size=settings.options.per_device_train_batch_size,
            weight_decay=settings.options.weight_decay or 0.0,
            warmup_steps=0.07,
            fp16=scales_loss(dtype, scorer.device),
        )
        set_length(args, settings.options.max_steps, len(rows["relation"]), *LENGTH)
        tuned: TunableBackbone = run(DistillationTrainer(model, args, rows, None, None))
    return tuned.eval()


def _rows(token_ids: Sequence[Tensor], targets: Tensor, corpus: Corpus, mask: Tensor) -> dict[str, Any]:
    """Every edit beside its original, and the texts without any two at a time."""
    edits = corpus.within(mask).edits
    relations = {EditKind.NEUTRAL: NEUTRAL_TWIN, EditKind.NO_BETTER: NO_BETTER_TWIN}
    links = [
        (each.original, each.edited, relations[kind.kind])
        for surrogate in corpus.biases
        for kind, each in edits.of(surrogate.name).by_type().items()
    ]
    is_alone = mask.clone()
    for original, _, _ in links:
        is_alone[original] = False
    alone = corpus.own(is_alone)
    links.append((alone[::2], alone.roll(-1)[::2], OTHER_SIDE))
    first, second = torch.cat([link[0] for link in links]), torch.cat([link[1] for link in links])
    relation = torch.cat([torch.full((len(original),), kind) for original, _, kind in links])
    return {
        "first_input_ids": IndexedColumn(token_ids, first),
        "second_input_ids": IndexedColumn(token_ids, second),
        "targets": torch.stack([targets[first], targets[second.where(relation == OTHER_SIDE, first)]], dim=1).float(),
        "relation": relation,
    }
