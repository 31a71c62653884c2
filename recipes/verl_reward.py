"""A reward function for verl that asks `card-hf serve`. It needs only Python's own library, so copy it anywhere.

    reward.custom_reward_function.path=recipes/verl_reward.py

Put each row's prompt, as a string or as messages, under `prompt` in its `extra_info`. The server's address is
`CARD_HF_URL`, or `url` in `reward_kwargs`, and its key is `CARD_HF_API_KEY`.
"""

import json
import os
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

PROMPT_KEYS = ("prompt", "raw_prompt", "question")
WORTH_RETRYING = (429, 502, 503, 504)


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any] | None = None,
    *,
    url: str | None = None,
    timeout: float = 180,
    retries: int = 6,
    **_: Any,
) -> float:
    """Raises if there is no reward, as a made-up one would be trained on."""
    prompts = [extra_info[key] for key in PROMPT_KEYS if extra_info and extra_info.get(key) is not None]
    if not prompts:
        raise ValueError("verl gives a reward function no prompt. Put it under 'prompt' in each row's extra_info.")
    url = (url or os.environ.get("CARD_HF_URL", "http://127.0.0.1:8000")).rstrip("/").removesuffix("/score")
    # A list from a Parquet file arrives as a NumPy array.
    body = json.dumps({"prompts": prompts[:1], "responses": [solution_str]}, default=lambda array: array.tolist())
    request = Request(f"{url}/score", body.encode(), {"Content-Type": "application/json"})
    if key := os.environ.get("CARD_HF_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    for attempt in range(retries + 1):
        time.sleep(attempt and 2 ** (attempt - 2))
        try:
            with urlopen(request, timeout=timeout) as reply:
                return float(json.load(reply)["rewards"][0])
        except HTTPError as error:
            failure = f"{error.code} {error.read().decode(errors='replace')}"
            if error.code not in WORTH_RETRYING:
                break
        except (OSError, HTTPException) as error:
            failure = str(error)
    raise RuntimeError(f"No reward from {url}: {failure}")
