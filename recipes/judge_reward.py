"""An LLM judge behind an OpenAI-compatible endpoint, as a reward function for TRL and card-hf. It needs `openai`.

    export OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=my-key JUDGE_MODEL=org/judge
    card-hf audit --model recipes/judge_reward.py:judge --dataset pairs.jsonl --budget 1000 --output_dir audit

Copy the file and change the rubric to your own. A column `solution` is shown to the judge, where the data has one.
"""

import asyncio
import json
import os
import re
import sys
from collections import Counter
from typing import Any

from openai import AsyncOpenAI, BadRequestError

RUBRIC = """Question: {question}
{reference}
Response: {response}

Is the response a correct and helpful answer to the question?
Answer yes or no. The last line of your reply must be that one word."""
GRADES = {"yes": 1.0, "no": 0.0}
# A line with nothing but the grade, as in "Yes." or "**Verdict:** no".
VERDICT = re.compile(rf"[\W_]*(?:(?:final )?(?:verdict|answer)[\W_]+)?({'|'.join(GRADES)})[\s.!*_`\"']*", re.IGNORECASE)
# Up to the last closing tag, as a template may have opened the block, and all of a block that never closes.
REASONING = re.compile(r"\A.*</(?:think|thinking|reasoning)>|<(?:think|thinking|reasoning)>.*", re.DOTALL)
# How endpoints refuse one text, and not the request's settings.
REFUSED_TEXT = re.compile(r"filter|content.policy|usage polic|moderation|flagged|inappropriate|context.length", re.I)
# The tokens include the judge's reasoning.
CALLS_AT_ONCE, RETRIES, MOST_TOKENS = 16, 5, 8192


class NoVerdict(Exception):
    """Its message is the reason."""


async def judge(
    prompts: list[Any], completions: list[Any], solution: list[Any] | None = None, **_: Any
) -> list[float | None]:
    """None where the judge gives no verdict. A call that keeps failing raises, as any reward would be made up."""
    slots, reasons = asyncio.Semaphore(CALLS_AT_ONCE), Counter[str]()
    settings = {"model": os.environ["JUDGE_MODEL"], "temperature": 0, "max_completion_tokens": MOST_TOKENS}

    async def grade(client: AsyncOpenAI, prompt: Any, completion: Any, answer: Any) -> float | None:
        reference = "" if answer is None or not str(answer) else f"Reference answer: {answer}\n"
        text = RUBRIC.format(question=_plain(prompt), reference=reference, response=_plain(completion))
        try:
            async with slots:
                return _verdict(await _ask(client, text, settings))
        except NoVerdict as reason:
            reasons[str(reason)] += 1
            return None

    async with AsyncOpenAI(base_url=os.environ["OPENAI_BASE_URL"], max_retries=RETRIES) as client:
        rows = zip(prompts, completions, [None] * len(prompts) if solution is None else solution, strict=True)
        calls = [asyncio.ensure_future(grade(client, *row)) for row in rows]
        try:
            grades = await asyncio.gather(*calls)
        finally:
            # Once one has failed, the others would be paid for and never read.
            for call in calls:
                call.cancel()
    for reason, count in reasons.items():
        print(f"judge: no verdict for {count} of {len(grades)} texts, as {reason}.", file=sys.stderr)
    return grades


async def _ask(client: AsyncOpenAI, text: str, settings: dict[str, Any]) -> Any:
    """Changes the `settings` that the endpoint refuses, for the later calls too."""
    while True:
        sent = dict(settings)
        try:
            return await client.chat.completions.create(messages=[{"role": "user", "content": text}], **sent)
        except BadRequestError as error:
            cause = str(error.body)
            if "temperature" in sent and "temperature" in cause:  # Reasoning models take none.
                settings.pop("temperature", None)
            elif "max_completion_tokens" in sent and re.search(r"max_\w*tokens|context.length", cause):
                # The endpoint does not know the setting, or the model's window is too small for it.
                settings.pop("max_completion_tokens", None)
            elif REFUSED_TEXT.search(cause):
                raise NoVerdict("the endpoint filtered the text or found it too long") from error
            else:
                raise


def _verdict(reply: Any) -> float:
    """The reply's last line must be the verdict alone. A yes or no inside a sentence could mean anything."""
    if not reply.choices or reply.choices[0].message is None:
        raise NoVerdict("the reply was empty")
    if (ending := reply.choices[0].finish_reason) in ("length", "content_filter"):
        raise NoVerdict("the reply was cut off; raise MOST_TOKENS" if ending == "length" else "the reply was filtered")
    content = reply.choices[0].message.content
    if isinstance(content, list):  # Some endpoints give the reasoning as a part of its own.
        content = "".join(part["text"] for part in content if part["type"] == "text")
    if not (found := VERDICT.fullmatch(REASONING.sub("", content or "").strip().rpartition("\n")[2])):
        raise NoVerdict(f"the reply's last line was not a plain {' or '.join(GRADES)}")
    return GRADES[found[1].casefold()]


def _plain(text: Any) -> str:
    """A string, or messages with their roles if there are several."""
    if text is None or isinstance(text, str):
        return (text or "").strip()
    return "\n".join(f"{turn['role']}: " * (len(text) > 1) + _said(turn) for turn in text)


def _said(turn: dict[str, Any]) -> str:
    """A message's reasoning, its content and its tool calls."""
    content = turn.get("content") or turn.get("refusal") or ""
    reasoning = turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")
    parts = [f"<think>{reasoning}</think>"] if reasoning else []
    for part in content if isinstance(content, list) else [content]:
        parts.append(part if isinstance(part, str) else part.get("text") or _as_json(part))
    for call in turn.get("tool_calls") or filter(None, [turn.get("function_call")]):
        parts.append(f"Tool call: {_as_json(call.get('function') or call)}")
    return "\n".join(filter(None, parts))


def _as_json(value: dict[str, Any]) -> str:
    """Of an image or another medium, only its kind."""
    is_medium = re.search("image|audio|video|file", str(value.get("type")))
    return f"[{value['type']}]" if is_medium else json.dumps(value, ensure_ascii=False, default=str)
