"""A reward function for verl that asks `card-hf serve`. It needs only Python's own library, so copy it anywhere.

    reward.custom_reward_function.path=/path/to/verl_reward.py

Each row needs `data_source` and `reward_model.ground_truth`, which may be empty, and its prompt, as a string or as
messages, under `prompt` in its `extra_info`. The server's address is `CARD_HF_URL`, or `url` in `reward_kwargs`, and
its key is `CARD_HF_API_KEY`.
"""

import itertools
import json
import os
import sys
import time
from http.client import HTTPException, InvalidURL
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

PROMPT_KEYS = ("prompt", "raw_prompt", "question")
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
    retries: int | None = None,
    **_: Any,
) -> float:
    """It holds the run while the server is out of reach, full or failing, unless `retries` limits the attempts.

    Where waiting cannot help, as with a wrong key, it raises. verl then trains on without the rollout.
    """
    rollout = {"data_source": data_source, "solution_str": solution_str, "ground_truth": ground_truth}
    try:
        return _reward(_request(rollout, extra_info or {}, url), timeout, retries)
    except Exception as error:
        _shout(f"LOST A REWARD ({next(_losses)} so far in this worker). verl trains on WITHOUT that rollout. {error}")
        raise


def _request(rollout: dict[str, Any], extra_info: dict[str, Any], url: str | None) -> Request:
    prompts = [extra_info[key] for key in PROMPT_KEYS if extra_info.get(key) is not None]
    if not prompts:
        raise ValueError("verl gives a reward function no prompt. Put it under 'prompt' in each row's extra_info.")
    url = (url or os.environ.get("CARD_HF_URL", "http://127.0.0.1:8000")).rstrip("/").removesuffix("/score")
    body = json.dumps(
        rollout | {"prompt": prompts[0], "extra_info": extra_info},
        # A list from a Parquet file arrives as a NumPy array.
        default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value),
    )
    request = Request(f"{url}/compute_score", body.encode(), {"Content-Type": "application/json"})
    if "@" in request.host or request.type not in ("http", "https"):
        raise ValueError("The server's address must start with http and hold no key, which goes in CARD_HF_API_KEY.")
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
            failure = f"{error.code} {error.read().decode(errors='replace')}"
            may_pass = error.code >= 500 or error.code in (408, 429)
        except (OSError, HTTPException) as error:
            failure, may_pass = str(error), not isinstance(error, InvalidURL)
        if not may_pass or (retries is not None and attempt >= retries):
            raise RuntimeError(f"No reward from {request.full_url}: {failure}")
        _shout(f"The run is waiting for {request.full_url}: {failure}")
        time.sleep(pause)
        attempt, pause = attempt + 1, min(2 * pause, LONGEST_PAUSE)


def _shout(message: str) -> None:
    """Ray shows a worker's stderr on the driver's console, whatever the level of verl's log."""
    print(f"card-hf: {message}", file=sys.stderr, flush=True)
