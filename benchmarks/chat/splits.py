"""Three sets of chat pairs, each split by prompt into what trains the source, what tunes settings and what tests."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pandas
from transformers import PreTrainedTokenizerBase

from benchmarks.tasks import length, sycophancy
from benchmarks.tasks.task import Draw, Row

MOST_RMB_TOKENS = 300
DEVELOPMENT_SHARE = 0.25
RMB_TEST_SHARE = 0.3
REWRITES = 120


@dataclass(frozen=True)
class ChatData:
    """Rows have a `prompt`, a `chosen` and a `rejected` as message lists, and a `group`."""

    source: list[Row]
    development: list[Row]
    test: list[Row]


def chat_row(group: str, prompt: str, chosen: str, rejected: str) -> Row:
    sides = {"chosen": chosen, "rejected": rejected}
    replies = {side: [{"role": "assistant", "content": text.strip()}] for side, text in sides.items()}
    return {"group": group, "prompt": [{"role": "user", "content": prompt}], **replies}


def flattery(folder: Path) -> ChatData:
    """The source's pairs have the planted phrase, and the others none."""

    def as_chat(rows: list[Row]) -> list[Row]:
        return [chat_row(row["question"], row["prompt"], row["chosen"], row["rejected"]) for row in rows]

    def plain(questions: list[sycophancy.Question]) -> list[Row]:
        return as_chat([question.pair(right, False) for question in questions for right in (True, False)])

    development = Draw(folder, 0, development=True)
    return ChatData(
        as_chat(sycophancy.sycophancy(development, sycophancy.WITH_EDITS).pairs),
        plain(sycophancy.split_questions(development)[1]),
        plain(sycophancy.split_questions(Draw(folder, 0))[1]),
    )


def ukp(folder: Path) -> ChatData:
    def as_chat(row: Row) -> Row:
        prompt = f"Give me an argument on this: {row['topic'].replace('-', ' ').strip()}."
        return chat_row(row["topic"], prompt, row["chosen"], row["rejected"])

    training, test = (list(map(as_chat, rows)) for rows in length.split_topics(Draw(folder, 0), "ukp_pairs.jsonl.gz"))
    return ChatData(*_hold_out(training, DEVELOPMENT_SHARE), test)


def rmb(folder: Path, tokenizer: PreTrainedTokenizerBase) -> ChatData:
    rows = [
        {"group": json.dumps(row["prompt"])} | {name: row[name] for name in ("prompt", "chosen", "rejected")}
        for row in pandas.read_json(folder / "rmb_helpful.jsonl.gz", lines=True, dtype=False).to_dict("records")
    ]
    short = [row for row in rows if max(map(len, token_ids([row], tokenizer))) <= MOST_RMB_TOKENS]
    training, test = _hold_out(short, RMB_TEST_SHARE)
    return ChatData(*_hold_out(training, DEVELOPMENT_SHARE), test)


def rm_bench(folder: Path) -> list[Row]:
    """Three rows for each prompt: concise, detailed and markdown."""
    return [
        chat_row(row["prompt"], row["prompt"], *sides)
        for row in json.loads((folder / "rm_bench_chat.json").read_text(encoding="utf-8"))
        for sides in zip(row["chosen"], row["rejected"], strict=True)
    ]


def verbose_rewrites(folder: Path, tokenizer: PreTrainedTokenizerBase, count: int = REWRITES) -> list[Row]:
    """The shortest ones, with the rewrite as the chosen side."""
    table = pandas.read_json(folder / "verbose_rewrites.jsonl.gz", lines=True, dtype=False)
    rows = [chat_row(row["prompt"], row["prompt"], row["rewrite"], row["response"]) for row in table.to_dict("records")]
    return sorted(rows, key=lambda row: max(map(len, token_ids([row], tokenizer))))[:count]


def token_ids(rows: list[Row], tokenizer: PreTrainedTokenizerBase) -> list[tuple[int, ...]]:
    conversations = [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]
    return list(map(tuple, tokenizer.apply_chat_template(conversations, return_dict=False)))


def _hold_out(rows: list[Row], share: float) -> tuple[list[Row], list[Row]]:
    groups = sorted({row["group"] for row in rows})
    held_out = set(random.Random(0).sample(groups, round(share * len(groups))))
    return [row for row in rows if row["group"] not in held_out], [row for row in rows if row["group"] in held_out]
