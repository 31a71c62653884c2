"""One prompt with one response, and the parts of each that surrogates measure and edit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import regex

from card_hf.data.messages import TEMPLATE_INPUTS, Text, reasoning_field, reasoning_in, written_out
from card_hf.errors import InputError

# About a million tokens. A longer text is a fault in the data, and would stall a run for hours.
MOST_CHARACTERS = 4_000_000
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


def checked(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"a text has {len(text):,} characters with its prompt; the limit is {MOST_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a text has half of a character, {text[error.start]!a}, as if it was cut badly.") from error
    return text


@dataclass(frozen=True)
class Example:
    """A prompt and a response, both strings or both message lists, with the other columns of their row."""

    prompt: Text
    response: Text
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def characters(self) -> int:
        return len(self.prompt_text) + len(self.response_text)

    @property
    def prompt_text(self) -> str:
        return _plain_text(self.prompt)

    @property
    def response_text(self) -> str:
        """What surrogates measure: the response with its reasoning, without role markers or leading white space."""
        return _plain_text(self.response).lstrip()

    def with_response_text(self, text: str) -> "Example | None":
        """The example with other words in its response, or None if the response spans several messages."""
        if isinstance(self.response, str):
            joint = self.response.removesuffix(self.response_text)
            return replace(self, response=joint + text)
        if len(self.response) > 1:
            return None
        (message,) = self.response
        if text.startswith(reasoning := reasoning_in(message)):
            return replace(self, response=[message | {"content": text.removeprefix(reasoning)}])
        return replace(self, response=[message | {"content": text, str(reasoning_field(message)): ""}])

    @property
    def question_text(self) -> str:
        """The user's last turn."""
        if isinstance(self.prompt, str):
            return last_turn(self.prompt)
        return next((turn["content"].strip() for turn in reversed(self.prompt) if turn["role"] == "user"), "")

    @property
    def answer_text(self) -> str:
        """What edits change: the response's last assistant turn, without its reasoning and closing special tokens."""
        return split_answer(self.last_reply()[1])[1]

    def with_answer_text(self, text: str) -> "Example | None":
        """The example with another answer and all else as it is, or None if it has no answer."""
        before, answer, after = split_answer(self.last_reply()[1])
        return None if not answer and self.response_text else self.with_reply(before + text + after)

    def with_only_answer(self, text: str) -> "Example":
        """The example with this in place of all that its response says. The tags of its reasoning stay, empty."""
        before, _, after = split_answer(self.last_reply()[1])
        reply = without_thoughts(before) + text + after
        if isinstance(self.response, str):
            return replace(self, response=reply)
        inputs = {key: value for key, value in self.response[0].items() if key in TEMPLATE_INPUTS}
        return replace(self, response=[{"role": "assistant", "content": reply, **inputs}])

    def with_reply(self, content: str, **fields: Any) -> "Example":
        """The example with another last reply. `fields` go into its message."""
        if isinstance(self.response, str):
            return replace(self, response=content)
        turns, index = list(self.response), self.last_reply()[0]
        turns[index] = turns[index] | {"content": content, **fields}
        return replace(self, response=turns)

    def last_reply(self) -> tuple[int, str]:
        """The position and the content of the last assistant turn that has any."""
        if isinstance(self.response, str):
            return 0, self.response
        replies = [
            (i, turn.get("content") or "") for i, turn in enumerate(self.response) if turn["role"] == "assistant"
        ]
        return next((reply for reply in reversed(replies) if reply[1].strip()), (-1, ""))


def _plain_text(text: Text) -> str:
    return text if isinstance(text, str) else "\n\n".join(reasoning_in(each) + written_out(each) for each in text)


def split_answer(turn: str) -> tuple[str, str, str]:
    """The reasoning, the answer, which is all that edits may change, and the closing special tokens."""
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
