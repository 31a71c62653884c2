"""Where a row's prompt ends and its responses begin."""

import re
from collections.abc import Iterator, Sequence
from os.path import commonprefix

from card_hf.data.columns import Row
from card_hf.data.messages import TOOLS, Messages, Text, as_messages, defines_tools, with_template_inputs
from card_hf.data.prompts import Prompt
from card_hf.errors import InputError

ASSISTANT_MARKER, HUMAN_MARKER = "\n\nAssistant:", "\n\nHuman:"
TEMPLATED_REPLY = re.compile(
    r"<\|(?:im_)?start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n|\[/INST\]"
)


def holds_prompt(response: Text) -> bool:
    if isinstance(response, str):
        return ASSISTANT_MARKER in response or TEMPLATED_REPLY.search(response) is not None
    return response[0]["role"] != "assistant"


def split_turns(
    prompt: Prompt, responses: Sequence[Text], inputs: Row, names: Sequence[str]
) -> list[tuple[Text, Text]]:
    """The prompt and the response of each side, or of a single response. `inputs` are for the chat template."""
    strings = [response for response in responses if isinstance(response, str)]
    if strings and isinstance(prompt.text, str):
        parts = split_strings(prompt.text, strings)
        # A transcript has its earlier turns, and roles around it would be doubled.
        is_transcript = holds_prompt(parts[0][0]) and (prompt.system or "") in parts[0][0] and not prompt.history
        has_tools = inputs.get(TOOLS) and defines_tools(inputs[TOOLS])
        if is_transcript or (prompt.system is None and prompt.history is None and not has_tools):
            return list(parts)
    conversations = [as_messages(response, "assistant") for response in responses]
    sides = [(_opened(prompt, asked), reply) for asked, reply in _split_messages(prompt.text, conversations, names)]
    return [
        (with_template_inputs(asked, inputs), reply) if asked else ([], with_template_inputs(reply, inputs))
        for asked, reply in sides
    ]


def _opened(prompt: Prompt, asked: Messages) -> Messages:
    """With the system prompt and the history, unless it has them."""
    own = [message for message in asked[:1] if message["role"] == "system"]
    turns, history = asked[len(own) :], prompt.history or []
    if prompt.system and not any(prompt.system in message["content"] for message in [*own, *history[:1]]):
        own = [*as_messages(prompt.system, "system"), *own]
    return [*own, *([] if turns[: len(history)] == history else history), *turns]


def split_strings(prompt: str, responses: Sequence[str]) -> list[tuple[str, str]]:
    """Without a prompt, the responses may be whole transcripts. These are only cut, and no character changes."""
    if prompt:
        return [(prompt, text) for text in responses]
    # Splitting at the first differing character, as TRL does, would hide a phrase that both sides share.
    shared = commonprefix(list(responses)) if len(responses) > 1 else ""  # noqa: RUF071
    parting = max(_after_last(marker, shared) for marker in (ASSISTANT_MARKER, HUMAN_MARKER))
    cuts = [
        _after_last(ASSISTANT_MARKER, text) or max((found.end() for found in TEMPLATED_REPLY.finditer(text)), default=0)
        for text in responses
    ]
    if ASSISTANT_MARKER in shared:
        cuts = [min(parting, *cuts)] * len(cuts)
    return [(text[:cut], text[cut:]) for text, cut in zip(responses, cuts, strict=True)]


def _after_last(marker: str, text: str) -> int:
    before, found, _ = text.rpartition(marker)
    return len(before + found)


def _split_messages(
    prompt: Text, sides: Sequence[Messages], names: Sequence[str]
) -> Iterator[tuple[Messages, Messages]]:
    # None where one side only goes on from the other.
    parting = next((index for index, turns in enumerate(zip(*sides, strict=False)) if turns[0] != turns[-1]), None)
    for side, name in zip(sides, names, strict=True):
        # Some sets, such as UltraFeedback, repeat the prompt at the start of both conversations.
        if prompt and not (holds_prompt(side) if isinstance(prompt, str) else side[: len(prompt)] == prompt):
            yield as_messages(prompt, "user"), side
            continue
        replies = [index for index, message in enumerate(side) if message["role"] == "assistant"]
        if not replies:
            raise InputError(f"{name!r} has no assistant message.")
        # Opening questions that differ are still prompts.
        start = replies[-1] if parting is None else min(max(parting, replies[0]), replies[-1])
        yield side[:start], side[start:]
