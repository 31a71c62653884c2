"""A whole RL batch at once from OpenRLHF's own client."""

import asyncio
import importlib
import logging
import logging.handlers
import os
import resource
import sys
import time
import types
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.experiment import Rows
from benchmarks.serving.launch import launched, peak_mebibytes
from card_hf.serving.server import SPARE_FILES, raised_file_limit

BURST = 16_384
# It stands for a model on a GPU, which would leave the processor to the server and the client.
PACED_SERVER = """
import time, zlib, card_hf
def paced(prompts, responses):
    time.sleep(len(responses) / 150)
    return [zlib.crc32(text.encode()) / 2**32 for text in responses]
card_hf.serve(paced, port=0)
"""
FILE_LIMITS = {"soft limit of 1,024 files": "-Sn 1024", "hard limit of 1,024 files": "-n 1024"}


def checksum(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


def openrlhf_client(url: str) -> Any:
    """Imported past its packages' own `__init__` files, which would need DeepSpeed."""
    for name in ("openrlhf", "openrlhf.utils"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(os.environ["OPENRLHF_PATH"], *name.split(".")))]
    return importlib.import_module("openrlhf.utils.agent").SingleTurnAgentExecutor(f"{url}/get_reward")


@raised_file_limit()
def burst(reviews: Sequence[str]) -> Rows:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert most_files > BURST + SPARE_FILES, "The client needs a file for each request: see ulimit -Hn."
    texts, rows = [f"{number} {reviews[number % len(reviews)]}" for number in range(BURST)], {}

    async def all_at_once(client: Any) -> list[Any]:
        asked = (client._fetch_rewards_via_http([f"Q: {text}"], ["Q: "], [None]) for text in texts)
        return await asyncio.gather(*asked, return_exceptions=True)

    for name, limit in FILE_LIMITS.items():
        with launched("-c", PACED_SERVER, file_limit=limit) as server:
            client, before = openrlhf_client(server.url), peak_mebibytes(server)
            # The client logs one line for each attempt that fails.
            failures = logging.handlers.BufferingHandler(sys.maxsize)
            logging.getLogger("openrlhf.utils.agent").handlers = [failures]
            start = time.perf_counter()
            replies = asyncio.run(all_at_once(client))
            got = [None if isinstance(reply, Exception) else reply[0]["rewards"][0] for reply in replies]
            right = sum(reward == checksum(text) for reward, text in zip(got, texts, strict=True))
            rows[name] = {
                "right": right,
                "wrong or lost": BURST - right,
                "attempts that failed": len(failures.buffer),
                "seconds": time.perf_counter() - start,
                "MiB added": peak_mebibytes(server) - before,
            }
    return rows
