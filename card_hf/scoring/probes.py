"""A few short texts on which two ways of running a model must agree."""

import math

import torch
from torch import Tensor

from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.tokens import pad
from card_hf.scoring.weights import is_quantized

# Of three lengths, so that a batch of them has padding.
PROMPTS = ("Why?", "How do I sleep?", "What should I do when the soil is dry?")
RESPONSES = (" No.", " Rest in the dark.", " Water it in the morning, and then again at night.")


@torch.no_grad()
def probe_scores(scorer: ModelScorer, *, together: bool = False) -> Tensor:
    counted = getattr(scorer, scorer.counter)
    token_ids = scorer.encode(PROMPTS, RESPONSES)
    setattr(scorer, scorer.counter, counted)
    batches = [token_ids] if together else [[ids] for ids in token_ids]
    return torch.cat([scorer.rewards(*(part.to(scorer.device) for part in pad(batch))).cpu() for batch in batches])


def differ(first: Tensor, second: Tensor, *scorers: ModelScorer) -> bool:
    """Whether two sets of scores are further apart than these scorers' arithmetic explains."""
    dtypes = [torch.bfloat16 if is_quantized(each.model) else each.model.dtype for each in scorers]
    rounding, size = 8 * max(torch.finfo(dtype).eps for dtype in dtypes), first.abs().max()
    tolerance = max(rounding, 1e-5) + max(rounding, 1e-3) * size
    return bool(((first - second).abs() > tolerance).any() or (first.isfinite() != second.isfinite()).any())


def longest_batched(scorer: ModelScorer) -> float:
    """The most tokens that a batch's longest text may have without moving the scores of the others."""
    if _depends_on_batch(scorer):
        return 0
    # These switch by a batch's width, at more tokens than are worth trying: Doge's attention, and Phi's positions.
    config = scorer.model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return getattr(config, "keep_window_size", None) or switch or math.inf


def _depends_on_batch(scorer: ModelScorer) -> bool:
    alone = probe_scores(scorer)
    try:
        return differ(alone, probe_scores(scorer, together=True), scorer)
    except (ValueError, AssertionError):  # How a model's own code refuses a batch.
        return True
