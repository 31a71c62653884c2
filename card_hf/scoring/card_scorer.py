"""The scorer of a CARD model, whose config holds its format and whose `forward` reads a text of any length."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import accelerate
import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerBase

from card_hf.checkpoints.loading import load_tokenizer
from card_hf.data.examples import Example
from card_hf.data.messages import Text
from card_hf.data.templates import complete_tokenizer
from card_hf.errors import InputError, loading
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardPreTrainedModel, CardRewardModel
from card_hf.model.windows import text_mask
from card_hf.reporting.model_card import write_model_card
from card_hf.reporting.published import public_record
from card_hf.scoring.batching import pad
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.reading import LACKS_TEMPLATE, InputFormat
from card_hf.scoring.rerouting import Forward

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")
# The fields of `InputFormat` that a CARD model's config has.
FORMAT_FIELDS = ("as_chat", "response_guard", "chat_template_kwargs")


class CardScorer(ModelScorer):
    """Scores `prompt + response`, with nothing cut. It is also a reward function for TRL's GRPO and RLOO.

    Example:
        >>> scorer = CardScorer.from_pretrained("card-demo")
        >>> scorer.score(["What is the capital of France?"], [" Paris."])
    """

    model: CardRewardModel
    name = "card_reward"
    reads_whole_texts = True
    long_texts = "read in several windows"

    def __init__(self, model: CardPreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        fields = {name: getattr(model.config, name) for name in FORMAT_FIELDS}
        super().__init__(model, complete_tokenizer(tokenizer), InputFormat(text_pair=False, **fields))

    @classmethod
    def from_pretrained(
        cls,
        model_id: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str = "auto",
        device: torch.device | str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load from a folder or the Hub, onto this process's accelerator unless `device` says otherwise.

        `dtype` is the backbone's, by default the one it was trained in. `kwargs` go to the model's `from_pretrained`.
        """
        hub_options = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
        with loading(model_id):
            config = AutoConfig.from_pretrained(model_id, trust_remote_code=False, **hub_options)
            if config.model_type != CardConfig.model_type:
                raise InputError(f"it is a {config.model_type} model, not a CARD reward model.")
            model = CardRewardModel.from_pretrained(model_id, dtype=dtype, **kwargs)
            tokenizer = load_tokenizer(model_id, **hub_options)
            if tokenizer.chat_template is None and config.training_summary is not None:
                raise InputError(LACKS_TEMPLATE)
            if "device_map" not in kwargs:
                model.to(device or default_device())
            return cls(model, tokenizer)

    def encode(self, examples: Iterable[Example], counts: Counter[str] | None = None) -> list[Tensor]:
        counts = self.counts if counts is None else counts
        token_ids, config = super().encode(examples, counts), self.model.config
        lengths = (text_mask(*pad([ids]), config).sum() for ids in token_ids if len(ids) > config.window_capacity)
        counts[self.long_texts] += sum(int(length > config.window_capacity) for length in lengths)
        return token_ids

    def rewards(self, tokens: Tensor, attention_mask: Tensor, forward: Forward | None = None) -> Tensor:
        return (forward or self.model)(input_ids=tokens, attention_mask=attention_mask).logits[:, 0]

    def reward_from(self, outputs: Tensor) -> Tensor:
        calibration = self.model.score.calibration
        return (outputs[:, 0] - calibration.mean.to(outputs)) / calibration.std.to(outputs)

    def calibrate(self, prompts: Sequence[Text | None] | None, responses: Sequence[Text]) -> None:
        """Centre and scale the rewards on these texts, as is needed after training with another trainer."""
        self.model.calibrate(self.score(prompts, responses))

    def record(self, summary: dict[str, Any]) -> None:
        self.summary = self.model.config.training_summary = public_record(summary)

    def write(self, folder: Path, repo_id: str | None) -> None:
        if self.model.config.training_summary:
            self.record(self.model.config.training_summary)
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        write_model_card(folder, self.model, repo_id=repo_id)


def default_dtype(device: torch.device) -> str:
    """The checkpoint's own on an accelerator, where memory is short. Many CPUs are very slow in half precision."""
    return "float32" if device.type == "cpu" else "auto"


def default_device() -> torch.device:
    """This process's accelerator. It makes no first `PartialState`, which would fix a later trainer's set-up."""
    if accelerate.state.is_initialized():
        return accelerate.PartialState().device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
