"""What the scorers with weights of their own share."""

import math
import os
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from huggingface_hub import CommitInfo, HfApi
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.checkpoints.model_files import MODEL_FILES
from card_hf.data.messages import Text
from card_hf.scoring.guard import ResponseGuard
from card_hf.scoring.rerouting import Route
from card_hf.scoring.scorer import BaseScorer, ScorerError
from card_hf.scoring.tokens import map_batches

_LOCKS: weakref.WeakKeyDictionary[PreTrainedModel, Any] = weakref.WeakKeyDictionary()


class ModelScorer(BaseScorer):
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    guard: ResponseGuard
    label_index = 0  # the reward's among the last layer's outputs
    padding_id: int | None = None  # by which a causal head finds the end of a text
    runtime: Route | None = None  # in which `score` runs the backbone, in place of torch
    counter: str  # the attribute in which `encode` counts the texts that exceed the window

    def __getstate__(self) -> dict[str, Any]:
        """transformers collects hidden states by hooks that cannot be pickled, and adds them again on demand."""
        with _LOCKS.setdefault(self.model, threading.RLock()):
            for module in self.model.modules():
                vars(module).pop("_output_capturing_hooks_installed", None)
                for key, hook in list(module._forward_hooks.items()):
                    if getattr(hook, "__name__", "") == "output_capturing_hook":
                        del module._forward_hooks[key]
        return dict(vars(self))

    @property
    def device(self) -> torch.device:
        """Where inputs go. The weights that a device map has offloaded are on none."""
        devices = (weight.device for weight in self.model.parameters() if not weight.is_meta)
        return next(devices, torch.device("cpu"))

    @abstractmethod
    def encode(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[Tensor]:
        """Each text's token ids, `[tokens]`, or ids beside their token types, `[tokens, 2]`."""

    @abstractmethod
    def rewards(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        """`[batch]`, with gradients, for encoded texts that are padded on the right."""

    @abstractmethod
    def reward_from(self, outputs: Tensor) -> Tensor:
        """The rewards, `[batch]`, that follow from the outputs of the model's last linear layer, `[batch, labels]`."""

    def read(self, token_ids: Sequence[Tensor]) -> Tensor:
        """The rewards of any number of encoded texts, `[texts]`."""
        return map_batches(self.rewards, token_ids, self.device, self.model.base_model, self.runtime)

    def _score(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        # Scoring switches the model's mode and the tokenizer's truncation, which another thread must not see.
        with _LOCKS.setdefault(self.model, threading.RLock()):
            return self._score_alone(prompts, responses)

    def _score_alone(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        encoded = self.encode(prompts, responses)
        keys = [tokens.numpy().tobytes() for tokens in encoded]
        distinct = dict(zip(keys, encoded, strict=True))
        was_training = self.model.training
        self.model.eval()
        try:
            rewards = self.read(list(distinct.values())).tolist()
        finally:
            self.model.train(was_training)
        if not all(map(math.isfinite, rewards)):
            raise ScorerError(f"The backbone overflowed in {self.model.dtype}. Load it with dtype float32 or bfloat16.")
        by_key = dict(zip(distinct, rewards, strict=True))
        return [by_key[key] for key in keys]


class SaveableScorer(ModelScorer, ABC):
    @abstractmethod
    def record(self, summary: dict[str, Any]) -> None:
        """Keep the settings and figures of the run that made the model, for its card."""

    @abstractmethod
    def save_pretrained(self, directory: str | os.PathLike[str], *, repo_id: str | None = None) -> None: ...

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | None = None,
        commit_message: str = "Upload CARD reward model",
    ) -> CommitInfo:
        """Upload all that `save_pretrained` writes, in one commit that also removes an earlier model's files."""
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory, repo_id=repo_id)
            return api.upload_folder(
                repo_id=repo_id, folder_path=directory, commit_message=commit_message, delete_patterns=list(MODEL_FILES)
            )
