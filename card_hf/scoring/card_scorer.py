"""A CARD model with its tokenizer."""

import os
from collections.abc import Sequence
from typing import Any, Self

import torch
from accelerate import PartialState
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerBase

from card_hf.data.examples import join
from card_hf.data.messages import Text
from card_hf.data.templates import complete_tokenizer
from card_hf.errors import InputError, loading
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardRewardModel
from card_hf.reporting.model_card import write_model_card
from card_hf.scoring.chat import TemplateMarkers, as_turns
from card_hf.scoring.guard import ResponseGuard
from card_hf.scoring.input_format import LACKS_TEMPLATE
from card_hf.scoring.model_scorer import SaveableScorer
from card_hf.scoring.tokens import count_long_texts, tokenize
from card_hf.scoring.vocabulary import load_tokenizer

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")


class CardScorer(SaveableScorer):
    """Scores `prompt + response`, with nothing cut. It is also a reward function for TRL's GRPO and RLOO.

    Attributes:
        as_chat: Whether plain strings go through the chat template, as for a chat model that `debias` made.
        long_text_count: How many of the texts scored so far were read in several windows.

    Example:
        >>> scorer = CardScorer.from_pretrained("card-demo")
        >>> scorer.score(["What is the capital of France?"], [" Paris."])
    """

    model: CardRewardModel
    counter = "long_text_count"

    def __init__(self, model: CardRewardModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model = model
        self.tokenizer = complete_tokenizer(tokenizer)
        self.as_chat: bool = model.config.as_chat
        self.guard = ResponseGuard(self.tokenizer, model.config.response_guard)
        self.long_text_count = 0
        self.__name__ = "card_reward"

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

    def encode(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[Tensor]:
        sides = [(prompt, self.guard(prompt, response)) for prompt, response in zip(prompts, responses, strict=True)]
        if self.as_chat:
            markers = TemplateMarkers(self.tokenizer)
            sides = [texts if markers.are_in(*texts) else as_turns(*texts) for texts in sides]
        token_ids = list(tokenize(self.tokenizer, [join(*texts, self.tokenizer) for texts in sides]))
        self.long_text_count += count_long_texts(token_ids, self.model.config)
        return token_ids

    def rewards(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(tokens, attention_mask).logits[:, 0]

    def reward_from(self, outputs: Tensor) -> Tensor:
        calibration = self.model.score.calibration
        return (outputs[:, 0] - calibration.mean.to(outputs)) / calibration.std.to(outputs)

    def describe(self) -> str:
        if self.as_chat:
            return "prompt and response as two turns, through its chat template"
        return "prompt and response as one text; message lists through its chat template"

    def notes(self) -> list[str]:
        long = [f"{self.long_text_count} read in several windows"] if self.long_text_count else []
        return long + self.guard.notes()

    def calibrate(self, prompts: Sequence[Text | None] | None, responses: Sequence[Text]) -> None:
        """Centre and scale the rewards on these texts, as is needed after training with another trainer."""
        self.model.calibrate(self.score(prompts, responses))

    def record(self, summary: dict[str, Any]) -> None:
        self.model.config.training_summary = summary

    def save_pretrained(self, directory: str | os.PathLike[str], *, repo_id: str | None = None) -> None:
        """Write weights, config, the model's code, the tokenizer and a model card whose example loads `repo_id`."""
        self.model.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)
        write_model_card(directory, self.model, repo_id=repo_id)


def default_dtype(device: torch.device) -> str:
    """The checkpoint's own on an accelerator, where memory is short. Many CPUs are very slow in half precision."""
    return "float32" if device.type == "cpu" else "auto"


def default_device() -> torch.device:
    """This process's accelerator, found without `PartialState()`, which would fix the set-up for a later trainer."""
    if PartialState._shared_state:
        return PartialState().device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
