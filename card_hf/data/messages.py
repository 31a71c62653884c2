"""Conversations as people store them, brought into the form that chat templates read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from card_hf.errors import InputError

Message = dict[str, Any]
Messages = list[Message]
Text = str | Messages

ROLE_KEYS, CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text", "parts")
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}
MEDIA = ("image", "audio", "video", "file", "document", "inline_data")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# Where a message may hold its reasoning apart from its content.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# What TRL gives the chat template beside the messages. The first message carries them, so that a prompt is one value.
TOOLS, TEMPLATE_KEYWORDS = TEMPLATE_INPUTS = ("tools", "chat_template_kwargs")


def as_messages(text: Text, role: str) -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def from_exchanges(exchanges: Iterable[Sequence[Any]]) -> Messages:
    """An exchange is a question and its answer."""
    turns = (zip(("user", "assistant"), exchange, strict=True) for exchange in exchanges)
    return [{"role": role, "content": text or ""} for turn in turns for role, text in turn]


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(value.get(key), str) for key in ROLE_KEYS)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def read_text(value: Any, column: str) -> Text:
    """A string, a message, a list of them, or an object with `messages`."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping) and is_conversation(value.get("messages")):
        return with_template_inputs(read_text(value["messages"], column), value)
    if is_message(value) or is_conversation(value):
        return [read_message(message) for message in (value if isinstance(value, list) else [value])]
    if is_parts(value) and value:
        return _content(value)
    raise InputError(f"{column!r} must be text or a list of messages with a role and content, not {value!r:.60}.")


def read_message(given: Any) -> Message:
    """With a `role` and a `content` that is a string. Other fields stay."""
    if not is_message(given):
        raise InputError(f"a message must have a role, but this is {given!r:.60}.")
    # Arrow gives every message the fields of all the others, as nulls.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    role = message.pop(next(key for key in ROLE_KEYS if key in message))
    if not isinstance(role, str):
        raise InputError(f"a message's role must be text, but this is {role!r:.60}.")
    content = next((message.pop(key) for key in CONTENT_KEYS if key in message), None)
    if media := [key for key in message if key.startswith(MEDIA[:3])]:
        raise media_error(media[0])
    calls = decoded(message.pop("tool_calls", None) or message.pop("function_call", None) or [], "tool_calls")
    if role == "function_call":
        calls, content = decoded(content, "a function_call"), None
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None and not message.get("refusal") and not reasoning_field(message):
        raise InputError(f"a message must have content or tool calls, but this is {given!r:.60}.")
    role = ROLES.get(role.casefold(), role)
    if role == "tool" and not isinstance(content, str) and not is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": role, "content": _content(message.get("refusal", "") if content is None else content), **message}


def defines_tools(value: Any) -> bool:
    """A column of that name may also just list a task's tools by name."""
    if isinstance(value, str):
        return value.lstrip().startswith("[") and (value.strip() == "[]" or "{" in value)
    return isinstance(value, list) and not is_conversation(value) and all(isinstance(each, Mapping) for each in value)


def with_template_inputs(text: Text, row: Mapping[str, Any]) -> Text:
    """With the row's `tools` and `chat_template_kwargs` in its first message. Only tools make a string a message."""
    tools = decoded(row[TOOLS], TOOLS) if defines_tools(row.get(TOOLS)) else None
    keywords = decoded(row.get(TEMPLATE_KEYWORDS) or {}, TEMPLATE_KEYWORDS)
    if tools and not defines_tools(tools):
        raise InputError(f"'tools' must be a list of definitions, not {tools!r:.60}.")
    if not isinstance(keywords, Mapping):
        raise InputError(f"{TEMPLATE_KEYWORDS!r} must map names to values, not {keywords!r:.60}.")
    # Arrow gives every row the names of all the others, as nulls.
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if not tools and (not keywords or isinstance(text, str)):
        return text
    inputs = {name: value for name, value in zip(TEMPLATE_INPUTS, (tools, keywords), strict=True) if value}
    messages = as_messages(text, "user")
    return [first | inputs for first in messages[:1]] + messages[1:]


def without_template_inputs(text: Text) -> Text:
    """The messages as their row has them."""
    if isinstance(text, str):
        return text
    return [{key: value for key, value in message.items() if key not in TEMPLATE_INPUTS} for message in text]


def reasoning_field(message: Message) -> str | None:
    return next(
        (name for name in REASONING_FIELDS if isinstance(message.get(name), str) and message[name].strip()), None
    )


def reasoning_in(message: Message) -> str:
    """The reasoning that a message holds in a field of its own, as it would stand before its content."""
    return f"<think>{message[field]}</think>" if (field := reasoning_field(message)) else ""


def written_out(message: Message) -> str:
    """Its content, and then its calls as the plain chat template shows them."""
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    return (message.get("content") or "") + "".join(
        f"\nCall: {call['name']}({json.dumps(call.get('arguments', {}), ensure_ascii=False, default=str)})"
        for call in calls
    )


def media_error(name: str) -> InputError:
    return InputError(f"it holds {name!r}, and a reward model here reads no images, audio, video or files.")


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(map(_part, content if isinstance(content, list) else [content]))


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise InputError(f"a message's content must be text, not {part!r:.60}.")
    filled = {key: value for key, value in part.items() if value is not None}
    kind = str(filled.get("type", "text"))
    if media := [name for name in (kind, *filled) if any(word in name for word in MEDIA)]:
        raise media_error(media[0])
    text = next((filled[key] for key in (kind, "text", "value", "content") if isinstance(filled.get(key), str)), None)
    if text is not None and kind in ("thinking", "reasoning"):
        return f"<think>{text}</think>"
    if text is None or kind not in TEXT_PARTS:
        raise InputError(f"a part of a message must be text, but this one is {kind!r}: {part!r:.60}.")
    return str(text)


def _call(call: Any) -> dict[str, Any]:
    """With its arguments as an object, which templates expect and OpenAI's format has as a string."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call must have a name, but this is {call!r:.60}.")
    try:
        arguments = decoded(function.get("arguments"), "arguments")
    except InputError:
        # A malformed call is often just what makes a response the worse one.
        arguments = function["arguments"]
    others = {key: value for key, value in call.items() if value is not None} if function is not call else {}
    return {"type": "function", **others, "function": {**function, "arguments": {} if arguments is None else arguments}}


def decoded(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise InputError(f"{name} must be JSON, not {value!r:.60}.") from error
