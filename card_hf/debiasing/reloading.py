"""Load a model that was saved in place, to show that it scores as the one in memory does."""

from pathlib import Path

import torch

from card_hf.checkpoints.own_code import has_own_code
from card_hf.checkpoints.weights import is_quantized
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.loading import load_scorer
from card_hf.scoring.probes import differ, probe_scores


@torch.random.fork_rng(devices=[])
def check_saved(scorer: ClassifierScorer, directory: Path) -> None:
    # A second copy may not fit the accelerator, but other people's code and kernels may run nowhere else.
    is_bound = has_own_code(scorer.model) or is_quantized(scorer.model)
    scorer.format.save(directory)
    saved = load_scorer(
        directory,
        device=scorer.device if is_bound else "cpu",
        dtype=scorer.model.dtype,
        trust_remote_code=scorer.trusts_remote_code,
    )
    assert isinstance(saved, ClassifierScorer)
    expected, found = probe_scores(scorer), probe_scores(saved)
    if differ(expected, found, scorer, saved):
        raise RuntimeError(
            f"The saved model scores {found.tolist()} where the debiased one scores {expected.tolist()}."
        )
