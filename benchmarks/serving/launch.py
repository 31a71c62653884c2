"""Start a server as a user would, and ask it for a reward."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp


class Server(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


@contextmanager
def launched(*arguments: str, file_limit: str = "-Sn 1024") -> Iterator[Server]:
    """Python with these arguments, under `ulimit` with those."""
    command = ["bash", "-c", f'ulimit {file_limit} && exec "$@"', "bash", sys.executable, *arguments]
    with tempfile.NamedTemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"http://[\d.:]+\d", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.2)
            yield Server(found[0], process)
        finally:
            process.terminate()


def serve_command(model: str, *flags: str) -> list[str]:
    return ["-m", "card_hf", "serve", "--model", model, "--port", "0", *flags]


async def rewards(session: aiohttp.ClientSession, url: str, texts: list[str]) -> list[float]:
    async with session.post(f"{url}/get_reward", json={"query": texts}, raise_for_status=True) as reply:
        return list((await reply.json())["rewards"])


def peak_mebibytes(server: Server) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]) / 1024


def processor_seconds(server: Server) -> float:
    """Of all its threads, in user and kernel mode."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
