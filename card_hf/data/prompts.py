"""Which columns make a row's prompt, and where its responses begin. No possible prompt is passed over in silence."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from card_hf.data.messages import (
    MEDIA,
    TOOLS,
    Messages,
    Text,
    as_messages,
    decoded,
    defines_tools,
    from_exchanges,
    is_conversation,
    media_error,
    read_text,
    with_template_inputs,
)
from card_hf.data.rows import NO_PROMPT, Row, find_columns, folded
from card_hf.errors import InputError

QUESTIONS = (
    *("question", "instruction", "query", "problem", "prompt_text", "user_prompt", "user_message", "user_input"),
    *("messages", "conversations", "conversation", "conversation_input", "prompt_messages", "dialogue", "chat"),
)
# Each is the prompt where there is no other, and else goes with it.
SUPPLEMENTS = ("context", "input", "inputs")
HISTORIES = ("history", "chat_history", "conversation_history")
SYSTEMS = ("system", "system_prompt", "system_message")

LIKE_A_PROMPT = re.compile(r"prompt|question|quer[yi]|instruct|request|post|article|document|passage|dialog|convers")
# Names of columns whose texts describe a row, and were not shown to the model that answered.
DESCRIPTIVE = re.compile(
    r"(^|_)(id|topic|group|category|subject|subset|domain|scenario|source|url|model|annotator|judge|reason|reasoning|"
    r"rationale|explanation|justification|comments?|notes?|feedback|critique|label|reference|answer|solution|date|time|"
    r"timestamp|type|meta|metadata|license)$|^(chosen|rejected)_"
)
ASSISTANT_MARKER, HUMAN_MARKER = "\n\nAssistant:", "\n\nHuman:"
TEMPLATED_REPLY = re.compile(
    r"<\|(?:im_)?start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n|\[/INST\]"
)


@dataclass(frozen=True)
class Prompt:
    text: Text
    system: str | None  # None without such a column
    history: Messages | None
    columns: tuple[str, ...]


def read_prompt(row: Row, taken: Collection[str], named: str | None, *, is_in_responses: bool) -> Prompt:
    """`taken` are the columns that have another use, and `named` is the user's `prompt_column`."""
    in_use = set(map(folded, taken))
    free = {name: value for name, value in row.items() if folded(name) not in in_use}
    if media := [name for name, value in free.items() if folded(name).rstrip("s") in MEDIA[:3] and value]:
        raise media_error(media[0])
    if named is not None and "prompt" not in row:
        return Prompt("", None, None, ())
    parts = {named or "prompt": _text(row["prompt"], "prompt")} if "prompt" in row else {}
    if not parts and not is_in_responses:
        parts = _question(free)
    if named is None and not is_in_responses:
        for name in find_columns(free, *SUPPLEMENTS):
            if _is_text(free[name]) or not parts:
                parts[name] = _text(free[name], name)

    system, history = (next(iter(find_columns(free, *names)), None) for names in (SYSTEMS, HISTORIES))
    if history and not parts and not is_in_responses and isinstance(free[history], str):
        parts, history = {history: free[history]}, None
    text = _joined(parts)
    is_missing = not is_in_responses and "prompt" not in row and not text and not (history and free[history])
    if is_missing and (likely := unread_texts(free, list(filter(None, (system, history))))):
        raise InputError(
            f"no prompt was found, but {' and '.join(map(repr, likely))} may hold one. "
            f"Pass --prompt_column {likely[0]}, or --prompt_column {NO_PROMPT} if there is none."
        )
    return Prompt(
        text,
        _plain(_text(free[system], system)) if system else None,
        _history(free[history], history) if history else None,
        tuple(filter(None, (system, history, *parts))),
    )


def unread_texts(row: Row, taken: Collection[str]) -> list[str]:
    """The other columns that could be part of a prompt."""
    used = {"prompt", *map(folded, taken)}
    return [name for name, value in row.items() if folded(name) not in used and _is_like_a_prompt(name, value)]


def _question(row: Row) -> dict[str, Text]:
    found = {name: _text(row[name], name) for name in find_columns(row, *QUESTIONS)}
    filled = [name for name, text in found.items() if text] or list(found)
    for other in filled[1:]:
        if _plain(found[other]) != _plain(found[filled[0]]):
            raise InputError(f"both {filled[0]!r} and {other!r} could be the prompt. Choose with prompt_column.")
    return {name: found[name] for name in filled[:1]}


def _text(value: Any, column: str) -> Text:
    if value in (None, []):
        return ""
    # WebGPT keeps its question beside where it came from.
    return read_text(value.get("full_text", value) if isinstance(value, Mapping) else value, column)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or is_conversation(value) or (isinstance(value, Mapping) and "messages" in value)


def _plain(text: Text) -> str:
    return text if isinstance(text, str) else "\n\n".join(message["content"] for message in text)


def _joined(parts: Mapping[str, Text]) -> Text:
    """A context comes before the question, and an input after it. What the question already quotes is left out."""
    kept: dict[str, Text] = {}
    for name, text in parts.items():
        if text and not any(_quotes(_plain(other), _plain(text)) for other in kept.values()):
            kept[name] = text
    ordered = [kept[name] for name in sorted(kept, key=lambda name: folded(name) != "context")]
    if all(isinstance(text, str) for text in ordered):
        return "\n\n".join(map(str, ordered))
    return [message for text in ordered for message in as_messages(text, "user")]


def _quotes(question: str, text: str) -> bool:
    """As whole words: "Add 15" does not quote the input 5."""
    return text in question and bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])", question))


def _history(value: Any, column: str) -> Messages:
    """Messages, or pairs of a question and its answer."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = decoded(value, repr(column))
    if isinstance(value, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in value):
        value = from_exchanges(value)
    return as_messages(_text(value, column) or [], "user")


def _is_like_a_prompt(name: str, value: Any) -> bool:
    if DESCRIPTIVE.search(folded(name)):
        return False
    if folded(name) in SUPPLEMENTS and value not in (None, "", [], {}):
        return True
    if isinstance(value, Mapping | list):
        inner = value.items() if isinstance(value, Mapping) else ((name, item) for item in value)
        return is_conversation(value) or any(_is_like_a_prompt(str(key), item) for key, item in inner)
    if not isinstance(value, str) or not any(map(str.isalpha, value)):
        return False
    # Chinese, Japanese and Thai have no spaces between their words.
    is_long = len(value.split(maxsplit=4)) > 3 or (
        len(value) > 8 and len(value.encode(errors="replace")) > 2.5 * len(value)
    )
    return is_long or value.rstrip().endswith(("?", "\uff1f")) or bool(LIKE_A_PROMPT.search(folded(name)))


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
