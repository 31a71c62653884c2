"""The part of a turn that edits may change: what stands between its reasoning and its closing special tokens."""

import regex

_THINKING = "(?:think|thinking|reasoning|thought)"
_SPECIAL_TOKEN = r"<[|\uff5c][^<>\s]+[|\uff5c]>|</?s>|<(?:bos|eos|start_of_turn|end_of_turn)>|\[(?:CLS|SEP|/?INST)\]"
# The opening tag may be the prompt's last token. A block that never closes leaves no answer.
REASONING = regex.compile(rf".*</{_THINKING}>\s*|\s*<{_THINKING}>.*", regex.DOTALL)
ENDING = regex.compile(rf"(?:\s*(?:{_SPECIAL_TOKEN}))+\s*", regex.REVERSE)
TURN_HEADER = regex.compile(
    rf"(?:{_SPECIAL_TOKEN})(?:(?:system|user|assistant|model)\b)?|(?:^|\n\n)(?:Human|User|Assistant):"
)


def split_answer(turn: str) -> tuple[str, str, str]:
    """What precedes the answer, the answer, and what follows it."""
    start = found.end() if (found := REASONING.match(turn)) else len(turn) - len(turn.lstrip())
    end = found.start() if (found := ENDING.match(turn, start)) else len(turn)
    return turn[:start], turn[start:end], turn[end:]


def last_turn(prompt: str) -> str:
    """What the user said last in a prompt that is one string, without any role markers."""
    return next((turn.strip() for turn in reversed(TURN_HEADER.split(prompt)) if split_answer(turn)[1].strip()), "")
