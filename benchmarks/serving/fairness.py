"""How long a request of one text waits beside the largest requests that the default limits permit."""

import asyncio
import io
import json
import time
from collections.abc import Awaitable, Sequence

import aiohttp

from benchmarks.harness.experiment import Rows
from benchmarks.serving.launch import launched, rewards, serve_command
from card_hf import ServeOptions
from card_hf.serving.batcher import CHARACTERS_PER_TOKEN, TOKENS_IN_A_BATCH

STOCK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
LIMITS, SMALL_REQUESTS = ServeOptions(), 3


def filled(reviews: Sequence[str], characters: int, most_bytes: int) -> list[str]:
    """As many different texts of that length as fit."""
    prose = " ".join(reviews).encode("ascii", "ignore").decode().translate(dict.fromkeys([*range(32), *b'"\\\x7f']))
    count = min(most_bytes // (characters + len('"", ')), LIMITS.max_request_texts)
    prose *= 1 + (characters + 97 * count) // len(prose)
    return [prose[97 * index : 97 * index + characters] for index in range(count)]


async def timed(work: Awaitable[object]) -> float:
    start = time.perf_counter()
    await work
    return time.perf_counter() - start


async def beside(url: str, reviews: Sequence[str], largest: dict[str, int]) -> Rows:
    rows = {}
    async with aiohttp.ClientSession() as session:

        async def health() -> None:
            async with session.get(f"{url}/health", raise_for_status=True) as reply:
                await reply.read()

        async def watch(waits: list[float]) -> None:
            while True:
                waits.append(await timed(health()))
                await asyncio.sleep(0.02)

        await rewards(session, url, list(reviews[:64]))
        batch = await timed(rewards(session, url, filled(reviews, 1020, CHARACTERS_PER_TOKEN * TOKENS_IN_A_BATCH)))
        for name, characters in largest.items():
            body = json.dumps({"query": filled(reviews, characters, LIMITS.max_request_bytes - 20)}).encode()
            json_type, small, checks = {"Content-Type": "application/json"}, list[float](), list[float]()
            sent = session.post(f"{url}/get_reward", data=io.BytesIO(body), headers=json_type, raise_for_status=True)
            large, watching = asyncio.ensure_future(sent), asyncio.create_task(watch(checks))
            # Until the large request is done, or the small ones have waited behind several of its batches.
            while not large.done() and sum(wait > batch / 2 for wait in small) < SMALL_REQUESTS:
                small.append(await timed(rewards(session, url, [reviews[len(small)]])))
                await asyncio.sleep(0.05)
            watching.cancel()
            if not large.cancel():
                large.result().close()
            # So that the next case starts on an idle server.
            await rewards(session, url, ["a"])
            rows[name] = {
                "a batch, seconds": batch,
                "longest wait, seconds": max(small),
                "in batches": max(small) / batch,
                "slowest /health, seconds": max(checks),
            }
    return rows


def fairness(model: str, reviews: Sequence[str]) -> Rows:
    whole = {"16,384 empty texts": 0, "16,384 texts in 16 MiB": 1019, "83 texts of 200,000 characters": 200_000}
    rows: Rows = {}
    for served, largest in ((model, whole), (STOCK_MODEL, {"4 texts of 4 million characters, cut": 4_000_000})):
        with launched(*serve_command(served)) as server:
            rows |= asyncio.run(beside(server.url, reviews, largest))
    return rows
