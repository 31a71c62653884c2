"""Run jobs under the shipped FSDP config, on two processes that share the CPU where there are no two GPUs.

Each job runs to its end, and once more with a fault in its last steps and a second start.
"""

import gc
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

import card_hf
from tests import tiny

TEXTS = tiny.TEXTS[:4]


class Killed(Exception):
    pass


def treat_the_cpu_as_gpus():
    """Accelerate offers FSDP only on accelerators, though torch's own runs over gloo."""
    # The second keeps DDP from being given a GPU's index.
    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", ACCELERATE_BYPASS_DEVICE_MAP="true")
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.wait_for_everyone = lambda _: torch.distributed.all_reduce(torch.zeros(1))
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *_, **__: barrier()


def held_weights():
    """The number of all weights that this process holds. A storage counts once, however many parameters use it."""
    gc.collect()
    weights = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    parts = (
        each.to_local() if isinstance(each, DTensor) else each
        for each in weights
        if isinstance(each, torch.nn.Parameter)
    )
    return sum(
        {
            part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() // part.element_size() for part in parts
        }.values()
    )


def run(name, arguments, folder, fatal_step=None):
    steps, held, types, prepare = [], [], {}, Accelerator.prepare

    def largest(weights):
        return str(max(weights, key=torch.Tensor.numel).dtype)

    def watch_sharding(accelerator, first, *others, **options):
        if accelerator.is_fsdp2 and isinstance(first, torch.nn.Module):
            types["whole"] = largest(first.parameters())
        return prepare(accelerator, first, *others, **options)

    def watch(optimizer, *_):
        steps.append(any(isinstance(weight, DTensor) for group in optimizer.param_groups for weight in group["params"]))
        if steps[-1] and not held:
            held.append(held_weights())
            types["learning"] = largest(weight for group in optimizer.param_groups for weight in group["params"])
        if len(steps) == fatal_step:
            raise Killed

    with register_optimizer_step_post_hook(watch), patch.object(Accelerator, "prepare", watch_sharding):
        result = getattr(card_hf, name)(**arguments, output_dir=folder)
    return {"steps": steps, "held": held, "types": types, "scores": result.scorer.score(None, TEXTS)}


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        treat_the_cpu_as_gpus()
    # Or each search for garbage and for weights would go through all that the imports left.
    gc.freeze()
    found = {}
    for key, (name, arguments, fatal_step) in json.loads(sys.argv[1]).items():
        found[key] = run(name, arguments, f"{key}/whole")
        if found[key]["steps"]:
            with suppress(Killed):
                run(name, arguments, f"{key}/resumed", fatal_step)
            found[key]["resumed"] = run(name, arguments, f"{key}/resumed")
    Path(f"found{os.environ['RANK']}.json").write_text(json.dumps(found))
