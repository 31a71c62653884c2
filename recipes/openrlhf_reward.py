"""A reward function for OpenRLHF that asks `card-hf serve`. It needs only urllib3, which Ray brings along.

    --reward.remote_url /path/to/openrlhf_reward.py

The server's address is `CARD_HF_URL`, and its key is `CARD_HF_API_KEY`. A key in OpenRLHF's own URL would be uploaded
to W&B with the other arguments.
"""

import json
import os
import sys
from typing import Any

import urllib3

TIMEOUT = 180
RETRY = urllib3.Retry(
    6, allowed_methods=None, status_forcelist=(429, 502, 503, 504), backoff_factor=0.5, raise_on_status=False
)
# OpenRLHF calls from asyncio's threads, of which there are at most 32.
CONNECTIONS = urllib3.PoolManager(maxsize=32)


def reward_func(queries: list[str], prompts: list[str], labels: Any = None, **_: Any) -> dict[str, Any]:
    """The server's `rewards`, `scores` and `extra_logs`."""
    url = os.environ.get("CARD_HF_URL", "http://127.0.0.1:8000").rstrip("/").removesuffix("/get_reward")
    headers, body = {"Content-Type": "application/json"}, json.dumps({"query": queries, "prompts": prompts})
    if key := os.environ.get("CARD_HF_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    try:
        reply = CONNECTIONS.request(
            "POST", f"{url}/get_reward", body=body, headers=headers, timeout=TIMEOUT, retries=RETRY, redirect=False
        )
        if reply.status == 200:
            return dict(json.loads(reply.data))
        failure = f"{reply.status} {reply.data.decode(errors='replace')}"
    except urllib3.exceptions.HTTPError as error:
        failure = str(error)
    # OpenRLHF logs the error among its routine lines, and crashes later on a reward of None.
    print(f"card-hf: LOST A REWARD. No reward from CARD_HF_URL: {failure}", file=sys.stderr, flush=True)
    raise RuntimeError(f"No reward from CARD_HF_URL: {failure}")
