"""64 clients: their rate beside scoring in process, and a long run of good, bad and broken requests."""

import asyncio
import random
import statistics
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import aiohttp

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.serving.launch import launched, rewards, serve_command
from benchmarks.speed.scoring import seconds

CLIENTS, TIMED_TEXTS, LONG_RUN = 64, 640, 10_000
MALFORMED = (b"{", b'{"query": 3}', b'{"query": ["\\ud83d"]}', b'{"query": ["a"], "prompts": []}', b"\xff" * 99)


async def at_once(send: Callable[[aiohttp.ClientSession, Any], Awaitable[None]], items: Iterable[Any]) -> None:
    remaining = iter(items)

    async def client(session: aiohttp.ClientSession) -> None:
        for item in remaining:
            await send(session, item)

    # OpenRLHF opens a connection for each request too.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


def throughput(model: str, reviews: list[str], runs: int) -> Rows:
    """Medians. Each run times the scorer in process before and after the server, as the machine's speed drifts."""
    scorer, rates, shares = card_hf.load_scorer(model), [], []
    with launched(*serve_command(model)) as server:

        async def send(session: aiohttp.ClientSession, text: str) -> None:
            await rewards(session, server.url, [text])

        scorer.score(None, reviews[:CLIENTS])
        asyncio.run(at_once(send, reviews[:CLIENTS]))
        for seed in range(runs):
            texts = random.Random(seed).sample(reviews, TIMED_TEXTS)
            before = seconds(scorer.score, None, texts)
            served = seconds(asyncio.run, at_once(send, texts))
            rates.append(len(texts) / served)
            shares.append((before + seconds(scorer.score, None, texts)) / 2 / served)
    figures = {"texts per second": statistics.median(rates), "share of the rate in process": statistics.median(shares)}
    return {"served": figures | {"lowest share": min(shares), "highest share": max(shares), "shares": shares}}
