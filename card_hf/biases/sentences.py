"""Where a response may be cut."""

import re

# Code, and tags such as those of reasoning blocks, tool calls and special tokens, must stay whole.
VERBATIM = re.compile(r"`|<[|/\w][^<>\s]*>")


def sentences(text: str) -> list[str]:
    return [sentence for sentence in re.split(r"(?<=[.!?]) +|(?<=[\u3002\uff01\uff1f])|\n+", text) if sentence.strip()]
