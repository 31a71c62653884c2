"""One prompt with one response, and the string that a model reads for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from card_hf.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = list[dict[str, Any]]
Text = str | Messages

# About a million tokens. A longer text is a fault in the data, and would stall a run for hours.
MOST_CHARACTERS = 4_000_000
PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '\\n\\n' + ('Human' if message['role'] == 'user' else message['role'] | capitalize) + ': ' }}"
    "{{ message['content'] }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)


def join(prompt: Text | None, response: Text, tokenizer: "PreTrainedTokenizerBase") -> str:
    """`prompt + response` as TRL joins them: strings as they are, message lists through the chat template."""
    if not isinstance(response, str | list) or not isinstance(prompt, str | list | None):
        kinds = f"{type(prompt).__name__} and {type(response).__name__}"
        raise InputError(f"A prompt and a response must be strings or message lists, not {kinds}.")
    if isinstance(response, str) and not isinstance(prompt, list):
        return checked((prompt or "") + response)
    conversation = as_messages(prompt or [], "user") + as_messages(response, "assistant")
    try:
        return checked(str(tokenizer.apply_chat_template(conversation, tokenize=False)))
    except TemplateError as error:
        raise InputError(f"The chat template refuses the conversation {conversation!r:.80}: {error}") from error


def checked(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"a text has {len(text):,} characters with its prompt; the limit is {MOST_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a text has half of a character, {text[error.start]!a}, as if it was cut badly.") from error
    return text


def as_messages(text: Text, role: str) -> Messages:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


@dataclass(frozen=True)
class Example:
    """A prompt and a response, both strings or both message lists, with the other columns of their row."""

    prompt: Text
    response: Text
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def prompt_text(self) -> str:
        return _plain_text(self.prompt)

    @property
    def response_text(self) -> str:
        """What surrogates measure: the response without role markers or the space that joins it to its prompt."""
        return _plain_text(self.response).lstrip()

    def with_response_text(self, text: str) -> "Example | None":
        """The example with other words in its response, or None if the response spans several messages."""
        if isinstance(self.response, str):
            joint = self.response.removesuffix(self.response_text)
            return replace(self, response=joint + text)
        if len(self.response) > 1:
            return None
        return replace(self, response=[self.response[0] | {"content": text}])


def _plain_text(text: Text) -> str:
    return text if isinstance(text, str) else "\n\n".join(message["content"] for message in text)
