"""`--tune lora` and `--tune full`: `CardRewardTrainer` on the source's backbone, before its last layer is corrected."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from trl import RewardConfig

from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.data.spool import Spool
from card_hf.evaluation.controlled import bradley_terry_weights
from card_hf.scoring.batching import pad
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.training.comparisons import Comparisons
from card_hf.training.reward_trainer import CardRewardTrainer
from card_hf.training.rows import Batch
from card_hf.training.runs import Runs
from card_hf.training.tunable import let_learn


class SourceTrainer(CardRewardTrainer):
    """A source's rewards are as its scorer reads them, whatever its family or labels, and here in `unit`s."""

    def __init__(self, *, source: ModelScorer, unit: float, args: RewardConfig, rows: Comparisons, lora: Any) -> None:
        self.source, self.unit, model = source, unit, source.model
        # TRL insists on one label and sets a padding token, which must not change how the source reads a text.
        config, model.config, tokenizer = model.config, copy.deepcopy(model.config), copy.deepcopy(source.tokenizer)
        model.config.num_labels, tokenizer.pad_token = 1, tokenizer.convert_ids_to_tokens(0)
        self.start(model, args, rows, None, processing_class=tokenizer, peft_config=lora, data_collator=_padded)
        model.config, self.processing_class = config, None

    def rewards(self, model: nn.Module, inputs: Batch) -> Tensor:
        return self.source.rewards(inputs["input_ids"], inputs["attention_mask"], model) / self.unit


class TunedBackbone:
    """It can go back any share of the way to the source's weights."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.weights = model, [weight for weight in model.parameters() if weight.requires_grad]
        self.start, self.end = Spool[Tensor]() if isinstance(model, PeftModel) else self._stored(), Spool[Tensor]()

    @torch.no_grad()
    def set_strength(self, strength: float) -> None:
        for adapter in self._adapters():
            adapter.set_scale("default", strength)
        if self.start:
            self.end = self.end or self._stored()
            for weight, start, end in zip(self.weights, self.start, self.end, strict=True):
                weight.copy_(start.lerp(end, strength))

    def finish(self, strength: float) -> list[Tensor]:
        """Leave a plain model at this strength, and return the weights that were changed."""
        self.set_strength(strength)
        changed = [adapter.get_base_layer().weight for adapter in self._adapters()] or self.weights
        plain = self.model.merge_and_unload(safe_merge=True) if isinstance(self.model, PeftModel) else self.model
        plain.eval().requires_grad_(False)
        return list(changed)

    def _adapters(self) -> list[LoraLayer]:
        return [module for module in self.model.modules() if isinstance(module, LoraLayer)]

    def _stored(self) -> Spool[Tensor]:
        return Spool(weight.detach().to("cpu", copy=True) for weight in self.weights)


def tune_backbone(
    scorer: ModelScorer, token_ids: Sequence[Tensor], source: Tensor, corpus: Corpus, runs: Runs
) -> TunedBackbone:
    """In place and at full strength, against the named biases, on all but the validation texts."""
    named = [each for each in corpus.surrogates if each.name not in corpus.held]
    corpus = replace(corpus, surrogates=named, edits=corpus.edits.where(lambda each: each.surrogate not in corpus.held))
    corpus = corpus.within(corpus.folds != VALIDATION)
    rows = Comparisons(corpus, token_ids, 1.0, runs.options.seed)
    spread = float(source[rows.labelled.examples()].std(correction=0)) or 1.0
    leads = ((source[rows.labelled.chosen] - source[rows.labelled.rejected]) / spread).float()
    if corpus.has_labels:
        # A source's rewards need not be log-odds of these labels.
        unit = spread / max(float(bradley_terry_weights(leads[:, None].double().numpy())[0]), 1.0)
    else:
        # Each pair is then to keep the source's lead.
        unit, rows.columns["gap"] = spread, leads

    lora = let_learn(scorer.model.requires_grad_(False), runs.options)
    with runs.stage("tuning", scorer.model.base_model) as shared, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The backbone or the encoder is being trained")
        args = runs.reward_config(shared, len(rows))
        trainer = SourceTrainer(source=scorer, unit=unit, args=args, rows=rows, lora=lora)
        tuned = TunedBackbone(trainer.model)
        runs.run(trainer)
    return tuned


def _padded(pairs: list[dict[str, Any]]) -> Batch:
    """TRL's own collator cannot pad ids beside their token types."""
    ids, mask = pad([torch.tensor(pair[side]) for side in ("chosen_ids", "rejected_ids") for pair in pairs])
    return {"input_ids": ids, "attention_mask": mask}
