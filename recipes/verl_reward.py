"""A reward function for verl that asks `card-hf serve`. It needs only Python's own library, so copy it anywhere.

    reward.custom_reward_function.path=/path/to/verl_reward.py +reward.custom_reward_function.reward_kwargs.retries=null

Each row needs `data_source` and `reward_model.ground_truth`, which may be empty, and its prompt, as a string or as
messages, under `prompt` in its `extra_info`. The server's address is `CARD_HF_URL`, or `url` in `reward_kwargs`, and
its key is `CARD_HF_API_KEY`.
"""

import itertools
import json
import os
import sys
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

PROMPT_KEYS = ("prompt", "raw_prompt", "question")
WORTH_RETRYING = (429, 502, 503, 504)
LONGEST_PAUSE = 30
_losses = itertools.count(1)


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any] | None = None,
    *,
    url: str | None = None,
    timeout: float = 180,
    retries: int | None = 6,
    **_: Any,
) -> float:
    """Raises if there is no reward, as a made-up one would be trained on. verl then trains on without the rollout.

    With `retries=None` it waits for a server that is full or out of reach, and so holds the run until that is back.
    """
    try:
        return _reward(_request(solution_str, extra_info or {}, url), timeout, retries)
    except Exception as error:
        _shout(f"LOST A REWARD ({next(_losses)} so far in this worker). verl trains on WITHOUT that rollout. {error}")
        raise


def _request(response: str, extra_info: dict[str, Any], url: str | None) -> Request:
    prompts = [extra_info[key] for key in PROMPT_KEYS if extra_info.get(key) is not None]
    if not prompts:
        raise ValueError("verl gives a reward function no prompt. Put it under 'prompt' in each row's extra_info.")
    url = (url or os.environ.get("CARD_HF_URL", "http://127.0.0.1:8000")).rstrip("/").removesuffix("/score")
    # A list from a Parquet file arrives as a NumPy array.
    body = json.dumps({"prompts": prompts[:1], "responses": [response]}, default=lambda array: array.tolist())
    request = Request(f"{url}/score", body.encode(), {"Content-Type": "application/json"})
    if "@" in request.host:
        raise ValueError("The server's address must hold no key. Set CARD_HF_API_KEY.")
    if key := os.environ.get("CARD_HF_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    return request


def _reward(request: Request, timeout: float, retries: int | None) -> float:
    attempt, pause = 0, 0.5
    while True:
        try:
            with urlopen(request, timeout=timeout) as reply:
                return float(json.load(reply)["rewards"][0])
        except HTTPError as error:
            failure, may_pass = f"{error.code} {error.read().decode(errors='replace')}", error.code in WORTH_RETRYING
        except (OSError, HTTPException) as error:
            failure, may_pass = str(error), True
        if not may_pass or (retries is not None and attempt >= retries):
            raise RuntimeError(f"No reward from {request.full_url}: {failure}")
        _shout(f"The run is waiting for {request.full_url}: {failure}")
        time.sleep(pause)
        attempt, pause = attempt + 1, min(2 * pause, LONGEST_PAUSE)


def _shout(message: str) -> None:
    """Ray shows a worker's stderr on the driver's console, whatever the level of verl's log."""
    print(f"card-hf: {message}", file=sys.stderr, flush=True)
