"""Lets TRL's `PPOTrainer` score a policy whose tokenizer is not the reward model's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.modeling_outputs import BaseModelOutput

from card_hf.data.messages import Text
from card_hf.errors import InputError
from card_hf.scoring.scorer import Scorer


class PPORewardAdapter(nn.Module):
    """The `reward_model` of a `PPOTrainer`: gives each rollout the score that `scorer` gives its prompt and response.

    PPO hands over the policy's token ids, and does not say where the prompt ends. Build the data set's `input_ids` with
    `encode_prompt`, or pass `prompts`, and the adapter finds each prompt again by its ids. A chat prompt thus reaches
    the reward model as messages, without the policy's role markers and default system prompt. If no chat prompt is
    known, a row with an unknown prompt is scored as one string.

    Args:
        scorer: Any `Scorer`, such as what `load_scorer` gives, or a `HackingMonitor`.
        policy_tokenizer: The tokenizer given to `PPOTrainer`. Its padding token must not be its end token.
        prompts: Strings or message lists, passed to `encode_prompt`.
    """

    base_model_prefix = "rollout_rewards"

    def __init__(self, scorer: Scorer, policy_tokenizer: PreTrainedTokenizerBase, prompts: Iterable[Text] = ()) -> None:
        super().__init__()
        if policy_tokenizer.pad_token_id in (None, policy_tokenizer.eos_token_id):
            raise InputError(
                "PPO masks every padding token, so the policy's tokenizer needs one that is not its end token: "
                'tokenizer.add_special_tokens({"pad_token": "[PAD]"}), then resize the embeddings.'
            )
        self.scorer = scorer
        # DeepSpeed needs a config and a weight. It would round and split the scorer's, so that model is no submodule.
        self.config, self.placeholder = PreTrainedConfig(), nn.Parameter(torch.zeros(1), requires_grad=False)
        self.policy_tokenizer = policy_tokenizer
        self._prompts: dict[tuple[int, ...], Text] = {}
        self._prompt_lengths: set[int] = set()
        self._has_chat_prompts = False
        for prompt in prompts:
            self.encode_prompt(prompt)

    def encode_prompt(self, prompt: Text) -> list[int]:
        """The policy's `input_ids` for a prompt, which the adapter remembers."""
        if isinstance(prompt, str):
            token_ids = self.policy_tokenizer(prompt)["input_ids"]
        else:
            token_ids = self.policy_tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
            self._has_chat_prompts = True
        # PPO masks the padding token wherever it stands.
        visible = tuple(token for token in token_ids if token != self.policy_tokenizer.pad_token_id)
        self._prompts[visible] = prompt
        self._prompt_lengths.add(len(visible))
        return list(token_ids)

    def rollout_rewards(self, input_ids: Tensor, attention_mask: Tensor, **kwargs: Any) -> BaseModelOutput:
        """Stands where PPO expects a backbone. Its hidden state is the row's reward at every token."""
        rows = [ids[attended.bool()].tolist() for ids, attended in zip(input_ids, attention_mask, strict=True)]
        prompts, responses = zip(*map(self._split, rows), strict=True)
        if None in (scores := list(self.scorer.score(prompts, responses))):
            raise InputError("PPO needs a reward for every rollout, but the reward function gave None or NaN for one.")
        rewards = torch.tensor(scores, dtype=torch.float32, device=input_ids.device)
        return BaseModelOutput(hidden_states=(rewards[:, None, None].repeat(1, input_ids.shape[1], 1),))

    def score(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def _split(self, row: list[int]) -> tuple[Text, str]:
        for length in sorted(self._prompt_lengths, reverse=True):
            prompt = self._prompts.get(tuple(row[:length])) if length <= len(row) else None
            if isinstance(prompt, list):
                return prompt, self._decode(row[length:])
            if prompt is not None:
                # Decoded alone, a SentencePiece response would lose its leading space.
                whole, start = self._decode(row), self._decode(row[:length])
                return prompt, whole[len(start) :] if whole.startswith(start) else self._decode(row[length:])
        if self._has_chat_prompts:
            raise InputError("A rollout starts with no known prompt. Build all input_ids with adapter.encode_prompt.")
        return "", self._decode(row)

    def _decode(self, token_ids: list[int]) -> str:
        return str(
            self.policy_tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )
