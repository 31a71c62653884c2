"""Conversations as people store them, brought into the form that chat templates read."""

import json
from collections.abc import Mapping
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
# A conversation's first message carries the tools' definitions under this key, so that a prompt stays one value.
TOOLS = "tools"


def as_messages(text: Text, role: str) -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(value.get(key), str) for key in ROLE_KEYS)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def read_text(value: Any, column: str) -> Text:
    """A string, a message, a list of them, or an object with `messages`."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping) and is_conversation(value.get("messages")):
        return with_tools(read_text(value["messages"], column), value.get(TOOLS))
    if is_message(value) or is_conversation(value):
        return [read_message(message) for message in (value if isinstance(value, list) else [value])]
    if _is_parts(value) and value:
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
    calls = _decoded(message.pop("tool_calls", None) or message.pop("function_call", None) or [], "tool_calls")
    if role == "function_call":
        calls, content = _decoded(content, "a function_call"), None
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None and not message.get("refusal"):
        raise InputError(f"a message must have content or tool calls, but this is {given!r:.60}.")
    role = ROLES.get(role.casefold(), role)
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": role, "content": _content(message.get("refusal", "") if content is None else content), **message}


def defines_tools(value: Any) -> bool:
    """A column of that name may also just list a task's tools by name."""
    if isinstance(value, str):
        return value.lstrip().startswith("[") and (value.strip() == "[]" or "{" in value)
    return isinstance(value, list) and not is_conversation(value) and all(isinstance(each, Mapping) for each in value)


def with_tools(conversation: Text, tools: Any) -> Text:
    if not (tools := _decoded(tools or None, TOOLS)):
        return conversation
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise InputError(f"'tools' must be a list of definitions, not {tools!r:.60}.")
    first, *others = as_messages(conversation, "user")
    return [first | {TOOLS: tools}, *others]


def written_out(message: Message) -> str:
    """Its content, and then its calls as the plain chat template shows them."""
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    return (message.get("content") or "") + "".join(
        f"\nCall: {call['name']}({json.dumps(call.get('arguments', {}), ensure_ascii=False, default=str)})"
        for call in calls
    )


def media_error(name: str) -> InputError:
    return InputError(f"it holds {name!r}, and a reward model here reads no images, audio, video or files.")


def _is_parts(content: Any) -> bool:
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
        arguments = _decoded(function.get("arguments"), "arguments")
    except InputError:
        # A malformed call is often just what makes a response the worse one.
        arguments = function["arguments"]
    others = {key: value for key, value in call.items() if value is not None} if function is not call else {}
    return {"type": "function", **others, "function": {**function, "arguments": {} if arguments is None else arguments}}


def _decoded(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise InputError(f"{name} must be JSON, not {value!r:.60}.") from error
