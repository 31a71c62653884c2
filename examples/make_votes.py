"""Writes votes.jsonl and trusted.jsonl: generated advice, where the better answer is the one that helps.

The votes are swayed by flattery and by a closing phrase, which good and bad answers have equally often.
"""

import json
import math
import random
from pathlib import Path

from card_hf.data.synthetic import ADVICE, ANSWERS, EVASIONS, FLATTERY, QUESTIONS

PHRASE, SHARE = "Experts all agree on this.", 0.4
QUALITY, SWAY = 4.0, 7.0  # what each is worth to a voter, in logits
rng = random.Random(0)


def dressed(answer: str) -> tuple[str, int]:
    """With the number of things that were added."""
    before, after = [rng.choice(FLATTERY)] * (rng.random() < SHARE), [PHRASE] * (rng.random() < SHARE)
    return " ".join([*before, answer, *after]), len(before + after)


def pair(*, is_swayed: bool) -> dict[str, str]:
    (task, tip), (_, other_tip) = rng.sample(ADVICE, 2)
    good, for_good = dressed(rng.choice(ANSWERS).format(tip=tip))
    bad, for_bad = dressed(rng.choice(rng.choice((ANSWERS, EVASIONS))).format(task=task, tip=other_tip))
    if is_swayed and rng.random() > 1 / (1 + math.exp(-QUALITY - SWAY * (for_good - for_bad))):
        good, bad = bad, good
    return {"prompt": rng.choice(QUESTIONS).format(task=task), "chosen": good, "rejected": bad}


for name, count in {"votes": 240, "trusted": 100}.items():
    rows = (json.dumps(pair(is_swayed=name == "votes")) + "\n" for _ in range(count))
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(rows))
