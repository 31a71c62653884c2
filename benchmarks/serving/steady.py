"""64 clients: their rate beside scoring in process, and a long run of good, bad and broken requests."""

import asyncio
import json
import random
import re
import statistics
from collections.abc import Awaitable, Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

import aiohttp

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.serving.launch import REQUEST_HEAD, launched, rewards, serve_command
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


def long_run(model: str, texts: list[str]) -> Rows:
    """A tenth of the requests are malformed, and a tenth hang up, before or after the end of their body."""
    expected, rng = card_hf.load_scorer(model).score(None, texts), random.Random(0)
    counts, memory = dict.fromkeys(("right", "wrong or lost", "refused", "dropped"), 0), list[float]()

    async def send(session: aiohttp.ClientSession, number: int) -> None:
        draw, index = rng.random(), rng.randrange(len(texts))
        try:
            if draw < 0.1:
                body, headers = rng.choice(MALFORMED), {"Content-Type": "application/json"}
                async with session.post(f"{url}/get_reward", data=body, headers=headers) as reply:
                    counts["refused" if reply.status in (400, 422) else "wrong or lost"] += 1
            elif draw < 0.2:
                body = json.dumps({"query": [texts[index]]}).encode()
                _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
                writer.write(f"{REQUEST_HEAD}{len(body)}\r\n\r\n".encode() + body[: rng.choice((5, None))])
                writer.close()
                counts["dropped"] += 1
            else:
                is_right = abs((await rewards(session, url, [texts[index]]))[0] - expected[index]) < 1e-4
                counts["right" if is_right else "wrong or lost"] += 1
        except (aiohttp.ClientError, TimeoutError):
            counts["wrong or lost"] += 1
        if (number + 1) % (LONG_RUN // 5) == 0:
            async with session.get(f"{url}/metrics") as reply:
                memory.append(
                    float(re.findall(r"\nprocess_resident_memory_bytes (\S+)", await reply.text())[0]) / 2**20
                )

    with launched(*serve_command(model)) as (url, _):
        asyncio.run(at_once(send, range(LONG_RUN)))
    return {"served": counts | {"MiB after a fifth": memory[0], "MiB at the end": memory[-1], "MiB": memory}}
