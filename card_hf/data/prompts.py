"""Which columns of a row make its prompt. A column that may hold one is never passed over in silence."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from card_hf.data.columns import Row, find_columns, folded
from card_hf.data.messages import (
    MEDIA,
    Messages,
    Text,
    as_messages,
    from_exchanges,
    is_conversation,
    media_error,
    read_text,
)
from card_hf.errors import InputError

QUESTIONS = (
    *("question", "instruction", "query", "problem", "prompt_text", "user_prompt", "user_message", "user_input"),
    *("messages", "conversations", "conversation", "conversation_input", "prompt_messages", "dialogue", "chat"),
)
# Each is the prompt where there is no other, and else goes with it.
SUPPLEMENTS = ("context", "input", "inputs")
HISTORIES = ("history", "chat_history", "conversation_history")
SYSTEMS = ("system", "system_prompt", "system_message")
NO_PROMPT = "none"

LIKE_A_PROMPT = re.compile(r"prompt|question|quer[yi]|instruct|request|post|article|document|passage|dialog|convers")
# Names of columns whose texts describe a row, and were not shown to the model that answered.
DESCRIPTIVE = re.compile(
    r"(^|_)(id|topic|group|category|subject|subset|domain|scenario|source|url|model|annotator|judge|reason|reasoning|"
    r"rationale|explanation|justification|comments?|notes?|feedback|critique|label|reference|answer|solution|date|time|"
    r"timestamp|type|meta|metadata|license)$|^(chosen|rejected)_"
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
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise InputError(f"{column!r} starts as a list, but is no JSON: {value!r:.60}.") from error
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
