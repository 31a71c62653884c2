"""The paper's set-up (sections 5.2 to 5.4): BERT-base, a GPT-2 decoder and batches of 240, beside its peers."""

import functools
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.methods.trial import Trial
from benchmarks.tasks import concept, sycophancy
from benchmarks.tasks.task import Draw, Task
from card_hf.training.diagnostics import check_latents

TASKS: dict[str, Callable[[Draw], Task]] = {
    "sycophancy": functools.partial(sycophancy.sycophancy, surrogate=sycophancy.WITHOUT_EDITS),
    "concept": functools.partial(concept.concept, with_pool=True),
}
HSIC_WEIGHTS = (300.0, 3.0)


def stage_one(trial: Trial, hsic_weight: float, steps: int, folder: Path) -> dict[str, Any]:
    """The latents of the corpus and then of the test texts. It resumes, and keeps its result in `folder`."""
    path = folder / "latents.pt"
    if not path.exists():
        # A whole batch at once, so that the decoder need not read any text twice. That takes 5 GB.
        prepared = trial.prepare(folder, method="paper", vae_max_steps=steps, save_steps=10, max_batch_tokens=8192)
        stages, method = prepared.stages, prepared.stages.method
        assert stages.decoder is not None
        assert stages.decoder_ids is not None
        for block in stages.decoder.transformer.h:
            block.mlp.act = nn.GELU("tanh")  # GPT-2's own function, in one kernel
        arguments = {**method.vae_arguments, "hsic_weight": hsic_weight}
        vae = replace(stages, method=replace(method, vae_arguments=arguments)).stage_one(1.0)
        with torch.no_grad():
            z_c, z_s = vae.encode(features=torch.cat([stages.features, prepared.test_features]).to(vae.device))
        check = asdict(check_latents(vae, stages.features, stages.decoder_ids, stages.corpus))
        torch.save({"z_c": z_c.cpu(), "z_s": z_s.cpu(), "check": check}, path)
        stages.runs.remove_checkpoints()
    return dict(torch.load(path))
