"""A reward function for OpenRLHF that asks `card-hf serve`. It needs only urllib3, which Ray brings along.

    --reward.remote_url /path/to/openrlhf_reward.py

The server's address is `CARD_HF_URL`, and its key is `CARD_HF_API_KEY`. A key in OpenRLHF's own URL would be uploaded
to W&B with the other arguments.
"""

import json
import os
import sys
import time
from typing import Any

import urllib3

TIMEOUT, LONGEST_PAUSE = 180, 30
# OpenRLHF calls from asyncio's threads, of which there are at most 32.
CONNECTIONS = urllib3.PoolManager(maxsize=32, timeout=TIMEOUT, retries=False)


def reward_func(queries: list[str], prompts: list[str], labels: Any = None, **_: Any) -> dict[str, Any]:
    """The server's `rewards`, `scores` and `extra_logs`.

    It holds the run while the server is out of reach, full or failing. It raises where waiting cannot help.
    """
    url = os.environ.get("CARD_HF_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/get_reward")
    body = json.dumps({"query": queries, "prompts": prompts, "labels": labels}, default=_as_json)
    headers, pause = {"Content-Type": "application/json"}, 0.5
    if key := os.environ.get("CARD_HF_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    while True:
        try:
            reply = CONNECTIONS.request("POST", f"{url}/get_reward", body=body, headers=headers)
            if reply.status == 200:
                return dict(json.loads(reply.data))
            failure = f"{reply.status} {reply.data.decode(errors='replace')}"
            may_pass = reply.status >= 500 or reply.status in (408, 429)
        except ValueError as error:
            failure, may_pass = f"{type(error).__name__}. Is it the address of card-hf serve?", False
        except urllib3.exceptions.HTTPError as error:
            failure, may_pass = str(error), True
        if not may_pass:
            # OpenRLHF logs the error among its routine lines, and crashes later on a reward of None.
            print(f"card-hf: LOST A REWARD. No reward from CARD_HF_URL: {failure}", file=sys.stderr, flush=True)
            raise RuntimeError(f"No reward from CARD_HF_URL: {failure}")
        print(f"card-hf: The run is waiting for CARD_HF_URL: {failure}", file=sys.stderr, flush=True)
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)


def _as_json(label: Any) -> Any:
    return label.tolist() if hasattr(label, "tolist") else str(label)
