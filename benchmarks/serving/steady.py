"""The rate at which 64 clients are served, beside scoring in process."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable

import aiohttp
import numpy as np

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.serving.launch import Server, launched, processor_seconds, rewards, serve_command

CLIENTS, TIMED_TEXTS = 64, 192
BASELINE = "in process, one call"
# A way to score texts, with the processor time of the process that does it.
Method = tuple[Callable[[list[str]], object], Callable[[], float]]


async def from_all_clients(url: str, texts: Iterable[str]) -> None:
    remaining = iter(texts)

    async def client(session: aiohttp.ClientSession) -> None:
        for text in remaining:
            await rewards(session, url, [text])

    # OpenRLHF opens a connection for each request too.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


def throughput(model: str, reviews: list[str], runs: int) -> Rows:
    """The methods take short turns on the same texts, as the machine's speed drifts."""
    scorer = card_hf.load_scorer(model)

    def in_calls(texts: list[str]) -> None:
        for start in range(0, len(texts), CLIENTS):
            scorer.score(None, texts[start : start + CLIENTS])

    def through(server: Server) -> Method:
        return lambda texts: asyncio.run(from_all_clients(server.url, texts)), lambda: processor_seconds(server)

    with launched(*serve_command(model)) as usual, launched(*serve_command(model, "--monitor", "false")) as unwatched:
        methods: dict[str, Method] = {
            BASELINE: (lambda texts: scorer.score(None, texts), time.process_time),
            "served": through(usual),
            "served without the monitor": through(unwatched),
            f"in process, calls of {CLIENTS}": (in_calls, time.process_time),
        }
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in methods}
        for method, _ in methods.values():
            method(reviews[:CLIENTS])
        for seed in range(runs):
            texts = random.Random(seed).sample(reviews, TIMED_TEXTS)
            for name, (method, used) in list(methods.items())[:: -1 if seed % 2 else 1]:
                processor, clock = used(), time.perf_counter()
                method(texts)
                times[name].append((used() - processor, time.perf_counter() - clock))

    # Sums and no medians, as the monitor scores its edits in only some of the turns.
    rows: Rows = {}
    for name, own in times.items():
        shares = [b[0] / t[0] for b, t in zip(times[BASELINE], own, strict=True)]
        share, by_clock = np.sum(times[BASELINE], 0) / np.sum(own, 0)
        rows[name] = {
            "texts per processor second": runs * TIMED_TEXTS / sum(each for each, _ in own),
            "share of the first row's rate": share,
            "lowest": min(shares),
            "highest": max(shares),
            "share by the clock": by_clock,
            "times": own,
        }
    return rows
