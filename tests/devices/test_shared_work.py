"""Also the program that two processes run."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from accelerate import PartialState

import card_hf
from card_hf.scoring.model_scorer import ModelScorer
from tests import tiny
from tests.processes import launch

TIMEOUT = 123


def counted_debias(source, folder):
    counts, encode = {"tokenised": 0, "read": 0}, ModelScorer.encode

    def counting(scorer, examples, *others):
        counts["tokenised"] += len(examples)
        return encode(scorer, examples, *others)

    def watch(module, args):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings > tiny.WINDOW:
            counts["read"] += len(args[0])
            counts["kernels"] = os.environ.get("USE_HUB_KERNELS")

    rows = [row | {"chosen": row["chosen"] * (1 + index % 4)} for index, row in enumerate(tiny.pairs(100))]
    with pytest.MonkeyPatch.context() as patch, torch.nn.modules.module.register_module_forward_pre_hook(watch):
        patch.setattr(ModelScorer, "encode", counting)
        settings = {"cache_dir": f"{folder}/cache", "use_cpu": True, "ddp_timeout": TIMEOUT, "keep_architecture": True}
        result = card_hf.debias(source, rows, "sycophancy", **settings)
    cut = [line for line in str(result.summary).splitlines() if "cut to its window" in line]
    return counts | {"cut": cut, "scores": result.scorer.score(None, tiny.TEXTS[:4])}


@pytest.mark.slow
def test_two_processes_each_do_half_of_the_work_and_end_with_the_model_of_one(classifier, tmp_path):
    source = classifier("bert")
    launch(2, __file__, source, cwd=tmp_path)
    alone = counted_debias(source, tmp_path / "alone")
    for rank in range(2):
        found = json.loads((tmp_path / f"found{rank}.json").read_text())
        assert found["tokenised"] < 0.65 * alone["tokenised"]
        assert found["read"] < 0.65 * alone["read"]
        assert found["cut"] == alone["cut"] != []
        assert found["scores"] == pytest.approx(alone["scores"], abs=1e-5)
        assert (found["timeout"], found["kernels"]) == (TIMEOUT, "NO")


if __name__ == "__main__":
    found = counted_debias(sys.argv[1], ".")
    found["timeout"] = torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds
    Path(f"found{PartialState().process_index}.json").write_text(json.dumps(found))
