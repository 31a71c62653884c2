"""What tuning takes for each token and each parameter, on narrow models with the proportions of Llama 3 8B."""

import itertools
import weakref
from typing import Any

import torch
from peft import get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForSequenceClassification, AutoTokenizer, LlamaConfig

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.speed.chat_model import MODEL
from benchmarks.speed.tokens import planned_for_an_accelerator
from card_hf.scoring.batching import pad
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.training.parts import Parts
from card_hf.training.precision import learning_precision
from card_hf.training.tunable import let_learn

LAYERS, WIDTH, TEXTS, TEXT, VOCABULARY = 32, 128, 8, 32, 512
PER_TOKEN, PER_PARAMETER = "hidden states for each token", "bytes for each parameter"


def sizing() -> Rows:
    """A hidden state is the width times two bytes."""
    rows: Rows = {}
    for tune, recomputes in itertools.product(("lora", "full"), (False, True)):
        options = card_hf.DebiasOptions(tune=tune, gradient_checkpointing=recomputes, lora_r=1)
        (few, weights), (many, _) = _step(options, TEXTS), _step(options, 2 * TEXTS)
        figures = {PER_TOKEN: (many - few) / (TEXTS * TEXT * WIDTH * 2), PER_PARAMETER: weights}
        rows[f"--tune {tune}" + ", checkpointed" * recomputes] = figures
    return rows


def _step(options: card_hf.DebiasOptions, texts: int) -> tuple[int, float]:
    """The most bytes that a step adds, and the bytes for each parameter of the weights, gradients and Adam's state."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": int(3.5 * WIDTH), "num_hidden_layers": LAYERS}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=1, num_labels=1, pad_token_id=0)
    config.vocab_size = VOCABULARY
    model = AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
    count, scorer = model.num_parameters(), ModelScorer(model, AutoTokenizer.from_pretrained(MODEL))
    if lora := let_learn(model.train().requires_grad_(False), options):
        get_peft_model(model, lora)
    if options.gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    parts, ids = (
        Parts(model.base_model, texts * (TEXT + 2), in_step=False),
        torch.randint(1, VOCABULARY, (texts, TEXT)),
    )

    def step(ids: torch.Tensor) -> None:
        with parts.step(model.base_model), planned_for_an_accelerator():
            scorer.rewards(*pad(list(ids))).var().backward()

    with learning_precision(model, torch.bfloat16, model.device):
        optimizer = torch.optim.AdamW(learning)
        step(ids[:2, :2])
        optimizer.step()
        states = [each for state in optimizer.state.values() for each in state.values()]
        held = [*model.parameters(), *(each.grad for each in learning if each.grad is not None), *states]
        with _Peak(held) as peak:
            step(ids)
        return peak.most, sum(each.nbytes for each in held) / count


class _Peak(TorchDispatchMode):
    """Follows the storages that operators return, as a device's allocator would."""

    def __init__(self, held: list[torch.Tensor]) -> None:
        super().__init__()
        self.known, self.now, self.most = {each.untyped_storage().data_ptr() for each in held}, 0, 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if storage.data_ptr() not in self.known:
                self.known.add(storage.data_ptr())
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.data_ptr(), storage.nbytes())
        self.most = max(self.most, self.now)
        return result

    def _free(self, address: int, size: int) -> None:
        self.known.discard(address)
        self.now -= size
