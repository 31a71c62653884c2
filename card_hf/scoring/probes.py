"""A few short texts on which two ways of running a model must agree."""

import math
from collections import Counter

import torch
from torch import Tensor

from card_hf.checkpoints.loading import is_offloaded, is_quantized
from card_hf.data.examples import Example
from card_hf.errors import InputError
from card_hf.scoring.batching import pad
from card_hf.scoring.exported import WAY_ROUND, ExportedBackbone
from card_hf.scoring.model_scorer import ModelScorer

# Of three lengths, so that a batch of them has padding.
PROBES = (
    Example("Why?", " No."),
    Example("How do I sleep?", " Rest in the dark."),
    Example("What should I do when the soil is dry?", " Water it in the morning, and then again at night."),
)


@torch.no_grad()
def probe_scores(scorer: ModelScorer, *, together: bool = False) -> Tensor:
    token_ids = scorer.encode(PROBES, Counter())
    batches = [token_ids] if together else [[ids] for ids in token_ids]
    device = scorer.device
    return torch.cat([scorer.rewards(ids.to(device), mask.to(device)).cpu() for ids, mask in map(pad, batches)])


def differ(first: Tensor, second: Tensor, *scorers: ModelScorer) -> bool:
    """Whether two sets of scores are further apart than these scorers' arithmetic explains."""
    dtypes = [torch.bfloat16 if is_quantized(each.model) else each.model.dtype for each in scorers]
    rounding, size = 8 * max(torch.finfo(dtype).eps for dtype in dtypes), first.abs().max()
    tolerance = max(rounding, 1e-5) + max(rounding, 1e-3) * size
    return bool(((first - second).abs() > tolerance).any() or (first.isfinite() != second.isfinite()).any())


def use_openvino(scorer: ModelScorer) -> None:
    """From now on it scores in OpenVINO, which must first give torch's scores for a batch and for a longer text."""
    model = scorer.model.eval()
    if scorer.device.type != "cpu" or model.dtype != torch.float32 or is_quantized(model) or is_offloaded(model):
        raise InputError(f"runtime openvino is for float32 weights that are all on the CPU. {WAY_ROUND}")
    batches = [scorer.encode(texts, Counter()) for texts in (PROBES, [Example("Why?", " Water it well." * 48)])]
    expected = torch.cat(list(map(scorer.read, batches)))
    scorer.runtime = ExportedBackbone(model.base_model)
    gap = (torch.cat(list(map(scorer.read, batches))) - expected).abs().max()
    if not gap <= 1e-4 * max(float(expected.abs().max()), 1):
        raise InputError(f"its scores in OpenVINO differ from torch's by {gap:.2g}. {WAY_ROUND}")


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
