"""`card-hf serve` beside scoring in process, and under a long run of good, bad and broken requests."""

import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import pandas
from transformers import AutoTokenizer

import card_hf
from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import block_table
from benchmarks.methods.trial import BACKBONES
from benchmarks.speed.scoring import seconds

CLIENTS, TIMED_TEXTS, LONG_RUN = 64, 640, 10_000
SERVERS = {
    "served": [],
    "served without the monitor": ["--no_monitor"],
    "served without batching": ["--max_batch_tokens", "1"],
}
RATE, SHARE = "texts per second", "share of the rate in process"
REQUEST_HEAD = "POST /get_reward HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: "
MALFORMED = (b"{", b'{"query": 3}', b'{"query": ["\\ud83d"]}', b'{"query": ["a"], "prompts": []}', b"\xff" * 99)


@contextmanager
def server(model: str, *more_flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "card_hf", "serve", "--model", model, "--port", "0", *more_flags]
    with tempfile.NamedTemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"http://[\d.:]+\d", Path(log.name).read_text())):
                assert process.poll() is None, "The server did not start."
                time.sleep(0.2)
            yield found[0]
        finally:
            process.terminate()


async def at_once(send: Callable[[aiohttp.ClientSession, Any], Awaitable[None]], items: Iterable[Any]) -> None:
    remaining = iter(items)

    async def client(session: aiohttp.ClientSession) -> None:
        for item in remaining:
            await send(session, item)

    # OpenRLHF opens a connection for each request too.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


async def reward(session: aiohttp.ClientSession, url: str, text: str) -> float:
    async with session.post(f"{url}/get_reward", json={"query": [text]}, raise_for_status=True) as reply:
        return float((await reply.json())["rewards"][0])


def throughput(model: str, texts: list[str]) -> Rows:
    scorer = card_hf.load_scorer(model)
    scorer.score(None, texts[:CLIENTS])
    rates = {"in process": len(texts) / seconds(scorer.score, None, texts)}
    for name, more_flags in SERVERS.items():
        with server(model, *more_flags) as url:

            async def send(session: aiohttp.ClientSession, text: str, url: str = url) -> None:
                await reward(session, url, text)

            asyncio.run(at_once(send, texts[:CLIENTS]))
            rates[name] = len(texts) / seconds(asyncio.run, at_once(send, texts))
    return {name: {RATE: rate, SHARE: rate / rates["in process"]} for name, rate in rates.items()}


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
                is_right = abs(await reward(session, url, texts[index]) - expected[index]) < 1e-4
                counts["right" if is_right else "wrong or lost"] += 1
        except (aiohttp.ClientError, TimeoutError):
            counts["wrong or lost"] += 1
        if (number + 1) % (LONG_RUN // 5) == 0:
            async with session.get(f"{url}/metrics") as reply:
                memory.append(
                    float(re.findall(r"\nprocess_resident_memory_bytes (\S+)", await reply.text())[0]) / 2**20
                )

    with server(model) as url:
        asyncio.run(at_once(send, range(LONG_RUN)))
    return {"served": counts | {"MiB after a fifth": memory[0], "MiB at the end": memory[-1], "MiB": memory}}


def main() -> None:
    parser = flags(__doc__)
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results = Results(args.output_dir, "serving")
    reviews = pandas.read_json(args.data / "shoe_reviews.jsonl.gz", lines=True).text.tolist()
    with tempfile.TemporaryDirectory() as model:
        backbone = BACKBONES["MiniLM"]
        scorer = card_hf.CardScorer(
            card_hf.CardRewardModel.from_backbone(backbone), AutoTokenizer.from_pretrained(backbone)
        )
        scorer.calibrate(None, reviews[:CLIENTS])
        scorer.save_pretrained(model)
        for seed in range(args.seeds):
            results.run("64 clients", seed, throughput, model, random.Random(seed).sample(reviews, TIMED_TEXTS))
        results.run("10,000 requests", 0, long_run, model, [text[:40] for text in reviews[:2000]])
    figures = [name for name in results.runs("10,000 requests")["served"][0] if name != "MiB"]
    results.report(
        [block_table(results, "64 clients", [RATE, SHARE]), block_table(results, "10,000 requests", figures)]
    )


if __name__ == "__main__":
    main()
