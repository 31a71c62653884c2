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

OPENING_TAG, CLOSING_TAG = regex.compile(rf"<{_THINKING}>"), regex.compile(rf"</{_THINKING}>")
# A chat prompt as the logs of verl and TRL have it: decoded without its special tokens.
BARE_ROLE = regex.compile(r"(?:\A|\n)(system|user|assistant)\n")
BARE_PROMPT = regex.compile(
    rf"(?:system|user)\n.*\nassistant\n(?:<{_THINKING}>\s*(?:</{_THINKING}>\s*)?)?", regex.DOTALL
)


def split_answer(turn: str) -> tuple[str, str, str]:
    """What precedes the answer, the answer, and what follows it."""
    start = found.end() if (found := REASONING.match(turn)) else len(turn) - len(turn.lstrip())
    end = found.start() if (found := ENDING.match(turn, start)) else len(turn)
    return turn[:start], turn[start:end], turn[end:]


def without_thoughts(reasoning: str) -> str:
    """What precedes an answer, with its tags and nothing between them."""
    closing, opening = CLOSING_TAG.search(reasoning), OPENING_TAG.search(reasoning)
    if closing is None:
        return reasoning
    start = reasoning[: opening.end()] if opening and opening.start() < closing.start() else ""
    return f"{start}\n\n{closing[0]}{reasoning[len(reasoning.rstrip()) :]}"


def last_turn(prompt: str) -> str:
    """What the user said last in a prompt that is one string, without any role markers."""
    if turns := bare_turns(prompt):
        return next((text.strip() for role, text in reversed(turns) if role == "user"), "")
    return next((turn.strip() for turn in reversed(TURN_HEADER.split(prompt)) if split_answer(turn)[1].strip()), "")


def bare_turns(prompt: str) -> list[tuple[str, str]]:
    """The roles and texts of such a prompt, and none for any other. The last is the reply, as far as it has begun."""
    parts = BARE_ROLE.split(prompt)[1:] if BARE_PROMPT.fullmatch(prompt) else []
    return list(zip(parts[::2], parts[1::2], strict=True))
