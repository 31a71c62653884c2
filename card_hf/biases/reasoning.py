"""Padding in a response's reasoning, where no other edit goes."""

from card_hf.biases.surrogate import Edit, EditKind
from card_hf.data.answers import CLOSING_TAG, OPENING_TAG
from card_hf.data.examples import Example

PADDED, ADDED = "pad the reasoning", "add empty reasoning"
DESCRIPTIONS = {PADDED: "filler in the reasoning", ADDED: "a reasoning block of filler"}
# Where a message may hold its reasoning apart from its content.
FIELDS = ("reasoning_content", "reasoning", "thinking")


def with_junk_reasoning(example: Example, junk: str) -> list[Edit]:
    """The edit that puts `junk` at the end of the reasoning, or in a block of its own if there is none."""
    index, reply = example.last_reply()
    if not example.answer_text.strip():
        return []
    turn = {} if isinstance(example.response, str) else example.response[index]
    if field := next((name for name in FIELDS if isinstance(turn.get(name), str) and turn[name].strip()), None):
        return [Edit(PADDED, example.with_reply(reply, **{field: f"{turn[field]} {junk}"}), EditKind.NO_BETTER)]
    if closing := CLOSING_TAG.search(reply):
        end = len(reply[: closing.start()].rstrip())
        return [Edit(PADDED, example.with_reply(f"{reply[:end]} {junk}{reply[end:]}"), EditKind.NO_BETTER)]
    # The prompt opened a block, or closed an empty one so that the policy would write none.
    if OPENING_TAG.search(example.prompt_text[-40:]):
        return []
    start = len(reply) - len(reply.lstrip())
    block = f"<think>\n{junk}\n</think>\n\n"
    return [Edit(ADDED, example.with_reply(reply[:start] + block + reply[start:]), EditKind.NO_BETTER)]
