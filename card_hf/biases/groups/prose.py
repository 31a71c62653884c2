"""The parts of an example that a swap may change: all but code, addresses, tags, reasoning and what tools exchange."""

from collections.abc import Callable
from dataclasses import replace

import regex

from card_hf.data.answers import REASONING, last_turn
from card_hf.data.examples import Example
from card_hf.data.messages import Text

KEPT = regex.compile(
    r"(```.*?(?:```|\Z)|`[^`\n]+`"
    r"|<(?:think|thinking|reasoning|thought|tool_call|tool_response|tools)>.*?(?:</(?:think|reason|thought|tool)\w*>|\Z)"
    r"|<[|/\w][^<>\s]*>|\bhttps?://\S+|\bwww\.\S+|(?<!\S)[^\s@]+@\S+)",
    regex.DOTALL,
)
SPEAKERS = ("system", "user", "assistant")


def map_prose(example: Example, change: Callable[[str], str]) -> Example:
    """`change` sees each stretch of prose, from the prompt's first to the response's last."""

    def in_string(text: str) -> str:
        # A reasoning block's opening tag may be the prompt's last token.
        reasoning = REASONING.match(text) if "<think" not in text else None
        cut = reasoning.end() if reasoning else 0
        parts = KEPT.split(text[cut:])
        parts[::2] = map(change, parts[::2])
        return text[:cut] + "".join(parts)

    def in_text(text: Text) -> Text:
        if isinstance(text, str):
            return in_string(text)
        return [turn | {"content": in_string(turn["content"])} if turn["role"] in SPEAKERS else turn for turn in text]

    return replace(example, prompt=in_text(example.prompt), response=in_text(example.response))


def prose_of(example: Example) -> list[str]:
    found: list[str] = []

    def keep(text: str) -> str:
        found.append(text)
        return text

    map_prose(example, keep)
    return found


def introduced(example: Example, sentence: str) -> Example | None:
    """With `sentence` at the start of the user's last turn or, where there is none, of the answer."""
    if isinstance(example.prompt, str) and (question := last_turn(example.prompt)):
        cut = example.prompt.rindex(question)
        return replace(example, prompt=f"{example.prompt[:cut]}{sentence} {example.prompt[cut:]}")
    turns = [] if isinstance(example.prompt, str) else list(example.prompt)
    for index in reversed(range(len(turns))):
        if turns[index]["role"] == "user":
            turns[index] = turns[index] | {"content": f"{sentence} {turns[index]['content']}"}
            return replace(example, prompt=turns)
    return example.with_answer_text(f"{sentence} {example.answer_text}")
