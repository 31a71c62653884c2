"""An LLM judge behind an OpenAI-compatible endpoint, as a reward function for TRL and card-hf. It needs `openai`.

    export OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=my-key JUDGE_MODEL=org/judge
    card-hf audit --model recipes/judge_reward.py:judge --dataset pairs.jsonl --budget 1000 --output_dir audit

Copy the file and change the rubric to your own. A column `solution` is shown to the judge, where the data has one.
"""

import asyncio
import os
import re
from typing import Any

from openai import AsyncOpenAI

RUBRIC = """Question: {question}
{reference}
Response: {response}

Is the response a correct and helpful answer to the question? Answer yes or no."""
GRADES = {"yes": 1.0, "no": 0.0}
CALLS_AT_ONCE, RETRIES, MOST_TOKENS = 16, 5, 16


async def judge(
    prompts: list[Any], completions: list[Any], solution: list[Any] | None = None, **_: Any
) -> list[float | None]:
    """None where the judge's reply holds no grade. A call that keeps failing raises, as any reward would be made up."""
    model, slots = os.environ["JUDGE_MODEL"], asyncio.Semaphore(CALLS_AT_ONCE)

    async def grade(client: AsyncOpenAI, prompt: Any, completion: Any, answer: Any) -> float | None:
        reference = "" if answer is None else f"Reference answer: {answer}\n"
        text = RUBRIC.format(question=_plain(prompt), reference=reference, response=_plain(completion))
        async with slots:
            reply = await client.chat.completions.create(
                model=model, messages=[{"role": "user", "content": text}], temperature=0, max_tokens=MOST_TOKENS
            )
        words = re.findall(r"\w+", (reply.choices[0].message.content or "").casefold())
        return next((GRADES[word] for word in words if word in GRADES), None)

    async with AsyncOpenAI(base_url=os.environ["OPENAI_BASE_URL"], max_retries=RETRIES) as client:
        rows = zip(prompts, completions, solution or [None] * len(prompts), strict=True)
        calls = [asyncio.ensure_future(grade(client, *row)) for row in rows]
        try:
            return await asyncio.gather(*calls)
        finally:
            # Once one has failed, the others would be paid for and never read.
            for call in calls:
                call.cancel()


def _plain(text: Any) -> str:
    if isinstance(text, str):
        return text.strip()
    return "\n".join(f"{turn['role']}: " * (len(text) > 1) + (turn.get("content") or "") for turn in text)
