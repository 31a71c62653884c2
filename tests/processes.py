"""Run Python, or two processes of it, as a user would."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_python(*arguments, env=None, cwd=None, check=True, timeout=600, more_path=None):
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), more_path]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": paths} | (env or {}),
        timeout=timeout,
    )
    assert result.returncode == 0 or not check, result.stderr[-12000:]
    return result


def launch(processes, script, *arguments, cwd=None, config="ddp.yaml"):
    """`accelerate launch` with a config that the recipes ship, whose processes use the CPU if told to."""
    options = ["--num_processes", 1]
    if processes > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        config = ROOT / "recipes/accelerate_configs" / config
        options = ["--config_file", config, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return run_python(
        "-m", "accelerate.commands.launch", *options, script, *arguments, env={"OMP_NUM_THREADS": "1"}, cwd=cwd
    )
