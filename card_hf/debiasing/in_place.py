"""Load the model that `debias` is to change, and save it or a newly trained one in its own class."""

import copy
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor

from card_hf.checkpoints.loading import has_own_code, is_offloaded, is_quantized
from card_hf.checkpoints.model_files import write_record
from card_hf.checkpoints.source_files import SourceFiles
from card_hf.errors import InputError, loading
from card_hf.reporting.model_card import write_model_card
from card_hf.scoring.batching import limit_batches
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.probes import differ, probe_scores
from card_hf.wording import counted


@dataclass
class StockSaver:
    """What a scorer's `save_pretrained` calls, for a model that is no CARD model."""

    files: SourceFiles | None = None
    changed: list[str] | None = None  # the names of the tensors that `debias` has changed
    saves_tokenizer: bool = True  # or else the source's files are copied

    def __call__(self, scorer: ModelScorer, folder: Path, repo_id: str | None) -> None:
        if self.files is None:
            scorer.model.save_pretrained(folder)
        else:
            self.files.save(scorer.model, self.changed or (), folder)
        if self.saves_tokenizer:
            scorer.tokenizer.save_pretrained(folder)
        scorer.format.save(folder)
        if self.files is not None:
            _check_saved(scorer, folder)
        write_record(folder, scorer.summary.get("settings", {}))
        about: dict[str, Any] = {"reads": scorer.describe(), "changed": self.changed, "family": scorer.family}
        write_model_card(folder, scorer.model, scorer.summary, repo_id=repo_id, **about)


def load_source(
    model: ModelSource, device: torch.device, max_batch_tokens: int | None = None, **options: Any
) -> ModelScorer:
    """A scorer whose weights may be changed. `options` are for `load_scorer`."""
    if options.get("device_map") is not None and PartialState().num_processes > 1:
        raise InputError("device_map spreads one process over the devices. Run it without accelerate launch.")
    source = load_scorer(model, device=device, dequantize=True, **options)
    if not isinstance(source, ModelScorer):
        raise InputError("debias needs a model's weights. Pass its id or folder.")
    if is_offloaded(source.model):
        raise InputError("debias cannot change weights that device_map has offloaded. Use more devices, or bfloat16.")
    if not isinstance(model, str | os.PathLike):
        if is_quantized(source.model):
            raise InputError("debias cannot copy a quantised model that is already loaded. Pass its id or folder.")
        # The caller's own must stay as it is.
        source = copy.copy(source)
        source.model, source.runtime = copy.deepcopy(source.model), None
    limit_batches(source.model.base_model, max_batch_tokens)
    if not isinstance(source, CardScorer):
        source.saver = _saver_for(source, model)
    return source


def keep_architecture(source: ModelScorer, changed: Iterable[Tensor]) -> list[str]:
    """From now on `source` is saved in its own layout, with these parameters new. Gives notes for the screen."""
    if not isinstance(saver := source.saver, StockSaver):
        return []
    weights = set(changed)
    named = {name: weight for name, weight in source.model.named_parameters() if weight in weights}
    saver.changed = list(named)
    if saver.files is None:
        return []
    saver.files.prepare(source.model, named)
    count = saver.files.left_behind
    return [f"Left behind: {counted(count, 'file')} of the source that loading does not need."] if count else []


def _saver_for(source: ModelScorer, given: ModelSource) -> StockSaver:
    if (checkpoint := source.checkpoint) is None:
        return StockSaver()
    if isinstance(given, str | os.PathLike):
        with loading(given):
            files = SourceFiles(checkpoint, source.family, source.tokenizer)
        # Merged, an adapter beside a value head or on a quantised base would not load where its source did.
        if checkpoint.adapter and not (source.family.head_file or files.is_quantized):
            files.save_whole_from_now(source.model)
        return StockSaver(files, saves_tokenizer=False)
    # The caller may have changed a loaded model or its tokenizer, and its folder may be gone.
    try:
        files = SourceFiles(checkpoint, source.family, source.tokenizer)
    except OSError:
        return StockSaver()
    files.save_whole_from_now(source.model)
    return StockSaver(files)


@torch.random.fork_rng(devices=[])
def _check_saved(scorer: ModelScorer, folder: Path) -> None:
    """Load the saved model, to show that it scores as the one in memory does."""
    # A second copy may not fit the accelerator, but other people's code and kernels may run nowhere else.
    device = scorer.device if has_own_code(scorer.model) or is_quantized(scorer.model) else "cpu"
    saved = load_scorer(folder, device=device, dtype=scorer.model.dtype, trust_remote_code=scorer.trusts_remote_code)
    assert isinstance(saved, ModelScorer)
    expected, found = probe_scores(scorer), probe_scores(saved)
    if differ(expected, found, scorer, saved):
        raise RuntimeError(f"The saved model scores {found.tolist()}, and the debiased one {expected.tolist()}.")
