"""The rate at which 64 clients are served, beside scoring in process."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable, Iterable

import aiohttp

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.serving.launch import launched, processor_seconds, rewards, serve_command

CLIENTS, TIMED_TEXTS = 64, 640
BASELINE = "in process, one call"


async def from_all_clients(url: str, texts: Iterable[str]) -> None:
    remaining = iter(texts)

    async def client(session: aiohttp.ClientSession) -> None:
        for text in remaining:
            await rewards(session, url, [text])

    # OpenRLHF opens a connection for each request too.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


def throughput(model: str, reviews: list[str], runs: int) -> Rows:
    """Medians. The methods take turns on the same texts, as the machine's speed drifts."""
    scorer = card_hf.load_scorer(model)

    def in_calls(texts: list[str]) -> None:
        for start in range(0, len(texts), CLIENTS):
            scorer.score(None, texts[start : start + CLIENTS])

    with launched(*serve_command(model)) as server:
        # Each with the processor time of the process that scores.
        methods: dict[str, tuple[Callable[[list[str]], object], Callable[[], float]]] = {
            BASELINE: (lambda texts: scorer.score(None, texts), time.process_time),
            "served": (
                lambda texts: asyncio.run(from_all_clients(server.url, texts)),
                lambda: processor_seconds(server),
            ),
            f"in process, calls of {CLIENTS}": (in_calls, time.process_time),
        }
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in methods}
        for name in (BASELINE, "served"):
            methods[name][0](reviews[:CLIENTS])
        for seed in range(runs):
            texts = random.Random(seed).sample(reviews, TIMED_TEXTS)
            for name, (method, used) in list(methods.items())[:: -1 if seed % 2 else 1]:
                processor, clock = used(), time.perf_counter()
                method(texts)
                times[name].append((used() - processor, time.perf_counter() - clock))

    rows: Rows = {}
    for name, own in times.items():
        shares, by_clock = ([b[kind] / t[kind] for b, t in zip(times[BASELINE], own, strict=True)] for kind in (0, 1))
        rows[name] = {
            "texts per processor second": TIMED_TEXTS / statistics.median(each for each, _ in own),
            "share of the first row's rate": statistics.median(shares),
            "lowest": min(shares),
            "highest": max(shares),
            "share by the clock": statistics.median(by_clock),
            "times": own,
        }
    return rows
