"""TRL's `RewardTrainer` with our objective: a whole model learns not to pay for the surrogates."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutput
from trl import RewardConfig, RewardTrainer

from card_hf.biases.specs import SurrogateSpec
from card_hf.checkpoints.model_files import write_record
from card_hf.data.examples import Example
from card_hf.data.files import DataSource
from card_hf.data.options import READING_KEYWORDS
from card_hf.data.pairs import PairSet
from card_hf.data.templates import complete_tokenizer
from card_hf.errors import InputError
from card_hf.features.shared_work import encode_examples
from card_hf.flags import check_counts
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.training_format import examples_in_trl_rows, trained_scorer
from card_hf.training import trl_setup
from card_hf.training.arguments import checked_strength, completed, for_whole_batches
from card_hf.training.comparisons import Comparisons
from card_hf.training.head_trainer import HeadTrainer
from card_hf.training.pair_trainer import PairTrainer
from card_hf.training.rows import Batch, Table
from card_hf.training.texts import TrainingTexts, refuse_without_text, warn_of
from card_hf.wording import counted


class CardRewardTrainer(PairTrainer, RewardTrainer):
    """TRL's `RewardTrainer`, for a reward that does not pay for the surrogates. It takes the same keywords.

    The loss is Bradley-Terry with an offset, plus a hinge on each edit and HSIC: `objective.py` has the formula.

    Args:
        model: A name or a stock classifier, which learns whole or through `peft_config`, and stays a stock classifier.
            Without a surrogate the loss is `RewardTrainer`'s. Or a `CardRewardModel`, for stage 2: you then get the
            trainer of its reward MLP, which centres and scales the rewards when it ends.
        args: A `RewardConfig`, or plain `TrainingArguments`.
        train_dataset, eval_dataset: Pairs of texts, in any layout that `card_hf.train` reads. An evaluation logs each
            bias's shift. A `CardRewardModel` also takes the columns `chosen_z_c` and `rejected_z_c`, and optionally
            `margin`. With a column `gap`, the difference between the two rewards is regressed on it instead. A row
            whose `no_better` is above 0 is no label: it costs that weight times the lead of its rejected side.
        surrogate, rewrites: As for `card_hf.train`, whose keywords for columns and `cache_dir` work here too.
        trusted: A few carefully labelled pairs, which are never trained on. They decide whether the reward may follow
            length, and in stage 2 how far.
        strength: From 0, for no debiasing, to 1.
        max_batch_tokens: The most tokens that the backbone reads at once. It changes the memory, and not the loss.

    Example:
        >>> trainer = CardRewardTrainer("org/chat-model", RewardConfig("rm"), train_dataset=rows, surrogate="padding")
        >>> trainer.train()
    """

    ends_whole = False
    scorer: ModelScorer | None = None  # it reads texts as training does; unknown if they came as tokens
    rows: Comparisons | None = None  # None where TRL reads the pairs itself

    def __new__(
        cls, model: Any = None, args: Any = None, train_dataset: Any = None, *more: Any, **keywords: Any
    ) -> Any:
        if not trl_setup.is_stage_two(model, args, train_dataset):
            return super().__new__(cls)
        if cls is not CardRewardTrainer:
            raise InputError(f"{cls.__name__} trains a whole model. For stage 2, use CardRewardTrainer with callbacks.")
        return HeadTrainer(model, args, train_dataset, *more, **keywords)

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
        trusted: DataSource | None = None,
        strength: float = 1.0,
        peft_config: PeftConfig | None = None,
        max_batch_tokens: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.max_batch_tokens, self.notes, strength = max_batch_tokens, list[str](), checked_strength(strength)
        check_counts(self, "max_batch_tokens")
        model = model if isinstance(model, nn.Module) else os.fspath(model)
        args = completed(args or trl_setup.default_arguments(model), RewardConfig, pad_to_multiple_of=None)
        tokenizer = processing_class or trl_setup.tokenizer_of(model, args)
        kwargs |= {"processing_class": tokenizer, "peft_config": peft_config}
        kwargs |= {} if trusted is None else {"trusted": trusted}

        if train_dataset is None or trl_setup.is_tokenised(train_dataset):
            refuse_without_text(surrogate, rewrites, kwargs)
        is_plain = not surrogate and rewrites is None and trusted is None and kwargs.keys().isdisjoint(READING_KEYWORDS)
        if is_plain and trl_setup.suits_trl(train_dataset, tokenizer, args):
            super().__init__(model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, **kwargs)
            if not trl_setup.is_tokenised(train_dataset):
                examples = examples_in_trl_rows(train_dataset)
                self.scorer = trained_scorer(self.model, self.processing_class, examples, by_trl=True)
            return

        self.texts = TrainingTexts.read(train_dataset, surrogate, rewrites, kwargs, args.data_seed, is_amended=False)
        model, corpus = (
            trl_setup.load_classifier(model, args, kwargs.pop("quantization_config", None)),
            self.texts.corpus,
        )
        self.scorer = trained_scorer(model, trl_setup.as_trl_sets_up(tokenizer, model, args), corpus.examples)
        if self.scorer.format.as_chat and not args.chat_template_path:
            complete_tokenizer(tokenizer)
        self.max_length, token_ids = args.max_length, self.table(corpus.examples)
        self.notes += self.texts.check_vocabulary(self.scorer.tokenizer)
        if skipped := int((~self.readable(token_ids, corpus.train)).sum()):
            self.notes.append(f"Warning: left out {counted(skipped, 'training pair')} over {self.max_length} tokens.")
        if cut := self.scorer.long_text_count:
            self.notes.append(f"Warning: cut the start off {counted(cut, 'text')} beyond the model's window.")
        warn_of(self.notes)
        rows = Comparisons(corpus.within(self._fits(token_ids)), token_ids, strength, args.seed)
        self.start(model, args, rows, eval_dataset, **kwargs | {"peft_config": trl_setup.with_head(peft_config)})

    def start(self, model: Any, args: RewardConfig, rows: Comparisons, eval_dataset: Any, **kwargs: Any) -> None:
        """TRL gets the labelled pairs as token ids. Its collator then pads them with the edits that a batch draws."""
        self.rows, self.objective, args = rows, rows.objective, for_whole_batches(args)
        self.collator = rows.collator = lambda pairs: pad_pairs(pairs)
        # `readable` has left the long pairs out, and the model is loaded.
        args.max_length = args.model_init_kwargs = None
        sides = {name: [ids.numpy() for ids in rows.columns[name][:]] for name in ("chosen_ids", "rejected_ids")}
        pairs = datasets.Dataset.from_dict(sides | {"margin": rows.pairs.margin.numpy(), "pair": range(len(rows))})
        super().__init__(model, args, train_dataset=pairs, eval_dataset=self.evaluation_rows(eval_dataset), **kwargs)
        pad_pairs: Any = self.data_collator
        self.data_collator, self.label_names = self._with_edits, ["winner"]
        self.add_callback(self.objective)

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        if self.rows is None:
            return super().compute_loss(model, inputs, return_outputs, **kwargs)
        loss, rewards = self.pair_loss(model, inputs)
        # TRL logs its metrics from a model's outputs, which are to be those for the labelled pairs.
        outputs = SequenceClassifierOutput(logits=rewards.detach().T.reshape(-1, 1))
        super().compute_loss(lambda **_: outputs, {"attention_mask": inputs["attention_mask"]})
        return (loss, {"rewards": rewards}) if return_outputs else loss

    def table(self, examples: Sequence[Example]) -> Table:
        assert self.scorer is not None
        return encode_examples(self.scorer, examples)

    def readable(self, table: Table, pairs: PairSet) -> Tensor:
        fits = self._fits(table)
        if not (kept := fits[pairs.chosen] & fits[pairs.rejected]).any():
            raise InputError(f"Every pair has a text of more than {self.max_length} tokens. Raise max_length.")
        return kept

    def evaluation_set(self, dataset: Any) -> Any:
        return dataset if self.rows is None else super().evaluation_set(dataset)

    def learning_backbone(self) -> PreTrainedModel | None:
        model = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        return None if self.rows is None else model.base_model

    def save_beside_model(self, folder: Path) -> None:
        """So that `load_scorer` reads texts as training did, and `debias` holds the biases that it removed."""
        if self.scorer is not None:
            self.scorer.format.save(folder)
            write_record(folder, self.recorded_settings())

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.rows is None or self.scorer is None:
            RewardTrainer.create_model_card(self, *args, **kwargs)
        else:
            self.write_card({"settings": self.recorded_settings()}, self.scorer.describe())

    def _fits(self, token_ids: Table) -> Tensor:
        return torch.tensor(list(map(len, token_ids))) <= (self.max_length or torch.inf)

    def _with_edits(self, pairs: Any) -> Any:
        """An evaluation's batches come ready."""
        assert self.rows is not None
        return pairs if isinstance(pairs, Mapping) else self.rows.__getitems__([each["pair"] for each in pairs])
