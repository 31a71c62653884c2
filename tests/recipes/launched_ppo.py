"""Run the PPO recipe under a launcher's config, and note what its scorer was given and gave."""

import runpy
import sys
from unittest.mock import patch

from accelerate import PartialState
from accelerate.state import AcceleratorState

import card_hf
from tests.devices.launcher import argument, report
from tests.processes import ROOT

RECIPE = str(ROOT / "recipes/ppo_with_card.py")


def run(flags):
    found, score = {"rollouts": []}, card_hf.HackingMonitor.score

    def noting(monitor, prompts, responses):
        found["spread"] = PartialState().distributed_type.value
        rewards = score(monitor, prompts, responses)
        found["rollouts"] += zip(prompts, responses, rewards, strict=True)
        return rewards

    with (
        patch.object(card_hf.HackingMonitor, "score", noting),
        # The next run needs the processes to be still joined.
        patch.object(AcceleratorState, "destroy_process_group"),
        patch.object(sys, "argv", [RECIPE, *map(str, flags)]),
    ):
        runpy.run_path(RECIPE, run_name="__main__")
    return found


if __name__ == "__main__":
    sys.path.append(str(ROOT / "recipes"))
    report({name: run([*flags, "--output_dir", name]) for name, flags in argument().items()})
