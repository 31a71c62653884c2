"""Score with any sequence classifier that has one label, as its users would."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from card_hf.data.examples import Example, Text, join
from card_hf.model.backbones import window_size
from card_hf.scoring.scorer import BaseScorer
from card_hf.scoring.tokens import complete_tokenizer, length_sorted_batches

# What sentence-transformers writes into the config of a cross-encoder.
CROSS_ENCODER_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")


class ClassifierScorer(BaseScorer):
    """`cut_text_count` says how many texts exceeded the window. They lose their start, so that the response stays."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text_pair: bool | None = None
    ) -> None:
        self.model = model.eval()
        self.has_own_template = tokenizer.chat_template is not None
        self.tokenizer = complete_tokenizer(tokenizer)
        is_cross_encoder = any(hasattr(model.config, field) for field in CROSS_ENCODER_FIELDS)
        self.text_pair = is_cross_encoder if text_pair is None else text_pair
        self.window = window_size(model.base_model, tokenizer)
        self.cut_text_count = 0

    def notes(self) -> list[str]:
        return [f"{self.cut_text_count} cut to its window, which can hide an edit"] if self.cut_text_count else []

    @torch.no_grad()
    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        encodings = [self._encode(Example(*texts)) for texts in zip(prompts, responses, strict=True)]
        padding = getattr(self.model.config, "pad_token_id", None)
        batches = length_sorted_batches([encoding["input_ids"] for encoding in encodings], self.model.device)
        rewards = torch.empty(len(encodings))
        # A causal head finds each text's end by the padding id, and without one it reads a single text.
        for batch in batches if padding is not None else ([position] for position in range(len(encodings))):
            inputs = {
                name: pad_sequence(
                    [encodings[position][name] for position in batch],
                    batch_first=True,
                    padding_value=(padding or 0) if name == "input_ids" else 0,
                ).to(self.model.device)
                for name in encodings[0]
            }
            rewards[batch] = self.model(**inputs).logits[:, 0].float().cpu()
        return rewards.tolist()

    def _encode(self, example: Example) -> dict[str, Tensor]:
        if self.text_pair:
            texts, is_templated = [example.prompt_text, example.response_text], False
        else:
            texts = [join(example.prompt, example.response, self.tokenizer)]
            is_templated = self.has_own_template and not isinstance(example.response, str)
        encoding = self.tokenizer(*texts, add_special_tokens=not is_templated, verbose=False)
        if len(encoding["input_ids"]) > self.window:
            self.cut_text_count += 1
            side, self.tokenizer.truncation_side = self.tokenizer.truncation_side, "right" if self.text_pair else "left"
            encoding = self.tokenizer(
                *texts, add_special_tokens=not is_templated, truncation=True, max_length=self.window
            )
            self.tokenizer.truncation_side = side
        return {name: torch.tensor(values, dtype=torch.long) for name, values in encoding.items()}
