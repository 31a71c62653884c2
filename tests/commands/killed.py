"""Start `train` once for each moment below, and kill it there. Forking pays for the imports only once."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

import card_hf
from card_hf.features import cache as feature_cache
from tests import tiny

STEPS = 6  # each of vanilla, stage 1 and stage 2
TOKENS_PER_SHARD = 1000
# The event, a part of its path, which occurrence is fatal, and the optimiser steps that then still change a weight.
MOMENTS = {
    "features": ("os.rename", "cache", 3, 18),
    "vanilla": ("step", "", 5, 14),
    "stage 1": ("step", "", 9, 10),
    "half a checkpoint": ("open", "stage-1-at-strength-1/checkpoint-4/trainer_state.json", 1, 10),
    "stage 2": ("step", "", 17, 2),
    "stage 1 with LoRA": ("step", "", 11, 8),
    "writing the model": ("open", "report.html", 1, 0),
    "moving the model": ("os.rename", "model/.saving/config.json", 1, 0),
}


def train(folder, quick, moment, **changes):
    settings = quick | {"max_steps": STEPS, "vae_max_steps": STEPS, "save_steps": 2, "strength": 1}
    settings |= {"per_device_train_batch_size": 40, "vae_per_device_train_batch_size": 48, "use_peft": "LoRA" in moment}
    folders = {"output_dir": folder / "model", "cache_dir": str(folder / "cache")}
    return card_hf.train(tiny.pairs(), "sycophancy", **settings | folders | changes)


def die_at(moment):
    fatal_event, path, occurrence, _ = MOMENTS[moment]
    count = itertools.count(1)

    def watch(event, arguments):
        if event == fatal_event and path in str(arguments[0]) and next(count) == occurrence:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    register_optimizer_step_post_hook(lambda *_: watch("step", [""]))


if __name__ == "__main__":
    feature_cache.CPU_TOKENS_PER_SHARD = TOKENS_PER_SHARD
    for index, moment in enumerate(MOMENTS):
        if os.fork() == 0:
            die_at(moment)
            train(Path(sys.argv[1], str(index)), json.loads(sys.argv[2]), moment)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL, moment
