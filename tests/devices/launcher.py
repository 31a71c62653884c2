"""`accelerate launch` of one script under several configs, on two GPUs or on two CPU processes that stand for them.

    python -m tests.devices.launcher MODULE CONFIG...

The libraries are imported once, and each launch is forked from that. It runs in a folder that is named as its config.
"""

import gc
import importlib.util
import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import trl
from accelerate import PartialState
from accelerate.commands.launch import launch_command, launch_command_parser
from accelerate.utils import DistributedType
from filelock import FileLock

from tests.processes import ROOT, run_python

DEEPSPEED_PATH = os.environ.get("DEEPSPEED_PATH")
HAS_DEEPSPEED = bool(DEEPSPEED_PATH) or importlib.util.find_spec("deepspeed") is not None
HAS_GPUS = torch.cuda.device_count() >= 2
STOCK = ["zero2", "zero3", "fsdp2"]
SPREAD = {"zero2": "DEEPSPEED", "zero3": "DEEPSPEED", "fsdp2": "FSDP", "fsdp": "FSDP", "ddp": "MULTI_GPU"}
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def config_file(name):
    """One of TRL's, or else of ours."""
    stock = Path(trl.__file__).parent / "accelerate_configs" / f"{name}.yaml"
    return stock if stock.exists() else ROOT / "recipes/accelerate_configs" / f"{name}.yaml"


def launches(script, argument, configs, tmp_path_factory):
    """Launch a module. The result gives a config's folder, and what each process `report`ed there."""
    configs = [name for name in configs if HAS_DEEPSPEED or not name.startswith("zero")]
    # Of pytest's workers, the first launches for all.
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / script.__name__
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            (folder / "argument.json").write_text(json.dumps(argument, default=str))
            environment = {"HF_HOME": str(folder / "home")} | ({} if HAS_GPUS else ON_THE_CPU)
            command = "-m", __name__, script.__name__, *configs
            run_python(*command, env=environment, cwd=folder, timeout=3000, more_path=DEEPSPEED_PATH)

    def found_under(name):
        if name not in configs:
            pytest.skip("DeepSpeed is neither installed nor in DEEPSPEED_PATH")
        paths = [folder / name / f"found{rank}.json" for rank in range(2)]
        assert all(path.exists() for path in paths), (folder / name / "log").read_text()[-12000:]
        return folder / name, *(json.loads(path.read_text()) for path in paths)

    return found_under


def argument():
    return json.loads(Path("../argument.json").read_text())


def without_noise():
    """Each process draws its own noise in stage 1, so only without it can two give the result of one."""
    return patch.object(torch, "randn_like", torch.zeros_like)


def report(found):
    Path(f"found{os.environ['RANK']}.json").write_text(json.dumps(found))
    # The other process may still be reading what this one sent.
    torch.distributed.barrier()


def treat_the_cpu_as_gpus():
    """Accelerate shards only on accelerators, though FSDP and DeepSpeed run over gloo."""
    import transformers.training_args

    # The second keeps DDP from being given a GPU's index.
    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", ACCELERATE_BYPASS_DEVICE_MAP="true")
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.wait_for_everyone = lambda _: torch.distributed.all_reduce(torch.zeros(1))
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *_, **__: barrier()
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def import_libraries():
    for name in ("transformers.models.llama.modeling_llama", "card_hf.commands.train.steps"):
        importlib.import_module(name)
    if HAS_DEEPSPEED:
        import deepspeed

        # Or it compiles its own communication.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    treat_the_cpu_as_gpus()


def launch(script, name):
    os.makedirs(name)
    os.chdir(name)
    with open("log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--config_file", config_file(name), "--num_processes", 2]
    flags += ["--main_process_ip", "127.0.0.1", "--main_process_port", port, script]
    args = launch_command_parser().parse_args(list(map(str, flags)))
    if not HAS_GPUS:
        # These reach torchrun.
        args.run_path, args.start_method = True, "fork"
    launch_command(args)


def main(module, *configs):
    if not HAS_GPUS:
        import_libraries()
    script = importlib.import_module(module).__file__
    # Or each search for garbage would go through all that the imports left.
    gc.freeze()
    for name in configs:
        process = multiprocessing.get_context("fork").Process(target=launch, args=(script, name))
        process.start()
        process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
