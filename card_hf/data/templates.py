"""Chat templates: a conversation as the string that a model reads, and what a template puts around the turns."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from card_hf.data.examples import bare_turns, checked
from card_hf.data.messages import TEMPLATE_KEYWORDS, TOOLS, Messages, Text, as_messages, read_message, written_out
from card_hf.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PLAIN_CHAT_TEMPLATE = (
    "{% if tools %}{{ '\\n\\nSystem: Tools: ' + tools | tojson }}{% endif %}"
    "{% for message in messages %}"
    "{{ '\\n\\n' + ('Human' if message['role'] == 'user' else message['role'] | capitalize) + ': ' }}"
    "{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}{% set function = call['function'] or call %}"
    "{{ '\\nCall: ' + function['name'] + '(' + function['arguments'] | default({}) | tojson + ')' }}"
    "{% endfor %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)
# With these a row, or a server's client, could replace the model's template or cut its text.
NOT_FOR_ROWS = frozenset(("chat_template", "tokenize", "truncation", "max_length"))
# Stand-ins for the turns' texts, which no template has of its own.
SYSTEM, QUESTION, ANSWER, NEXT_QUESTION, HIDDEN = "Zs", "Zq", "Zr", "Zt", "Zh"
# Some templates write their role markers in ordinary tokens.
ROLE_MARKER = re.compile(r"<\|\w+\|>|\[/?INST\]")


def complete_tokenizer(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """Give a tokenizer, in place, what TRL needs: an end token, a padding token and a chat template.

    The vocabulary does not grow.
    """
    if tokenizer.eos_token is None:
        tokenizer.eos_token = tokenizer.sep_token or tokenizer.pad_token
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.chat_template is None:
        tokenizer.chat_template = PLAIN_CHAT_TEMPLATE
    return tokenizer


def join(prompt: Text | None, response: Text, tokenizer: "PreTrainedTokenizerBase", **rendering: Any) -> str:
    """`prompt + response` as TRL joins them: strings as they are, message lists through the chat template."""
    if not isinstance(response, str | list) or not isinstance(prompt, str | list | None):
        kinds = f"{type(prompt).__name__} and {type(response).__name__}"
        raise InputError(f"A prompt and a response must be strings or message lists, not {kinds}.")
    if isinstance(response, str) and not isinstance(prompt, list):
        return checked((prompt or "") + response)
    return checked(
        render(as_messages(prompt or [], "user") + as_messages(response, "assistant"), tokenizer, **rendering)
    )


def render(
    conversation: Messages,
    tokenizer: "PreTrainedTokenizerBase",
    defaults: Mapping[str, Any] | None = None,
    writes_out_tools: bool = True,
) -> str:
    """`defaults` are for the template's variables that the conversation does not set.

    A template that knows no tools would drop them, so with `writes_out_tools` it gets them inside the messages.
    """
    messages = list(map(read_message, conversation))
    first = messages[0] if messages else {}
    keywords = {TOOLS: first.pop(TOOLS, None), **(defaults or {}), **first.pop(TEMPLATE_KEYWORDS, {})}
    if refused := NOT_FOR_ROWS.intersection(keywords):
        raise InputError(f"{TEMPLATE_KEYWORDS} may set the template's variables, but not {min(refused)!r}.")
    tools = keywords[TOOLS]
    template = tokenizer.get_chat_template(tools=tools)
    if writes_out_tools and "tool_calls" not in template:
        messages = [message | {"content": written_out(message)} for message in messages]
    if writes_out_tools and tools and "tools" not in template:
        listed = f"Tools: {json.dumps(tools, ensure_ascii=False, default=str)}"
        # Some templates refuse a system turn, so a conversation without one gets none.
        messages[0]["content"] = f"{listed}\n\n{messages[0]['content']}"
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **keywords))
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The chat template refuses the conversation {conversation!r:.80}: {error}") from error


def as_turns(prompt: Text, response: Text) -> tuple[Text, Text]:
    """A user's and an assistant's turn. Message lists stay as they are."""
    if isinstance(prompt, str) and isinstance(response, str) and (turns := bare_turns(prompt)):
        *asked, (_, begun) = turns
        return [{"role": role, "content": text} for role, text in asked], as_messages(begun + response, "assistant")
    return as_messages(prompt, "user") if prompt != "" else [], as_messages(response, "assistant")


class TemplateMarkers:
    """Found by rendering short conversations, since templates share no syntax that could be parsed.

    Attributes:
        start: All that precedes the first question, with any default system prompt.
        opening: What stands between a question and its answer.
        closing: What follows the last answer.
        start_token: The tokenizer's start token, if the template writes it.
        special_tokens: The tokenizer's, and the template's role markers.
        tags_hide_text: Whether the template drops text that stands before a `</think>`.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        whole = self._rendered(("user", QUESTION), ("assistant", ANSWER))
        self.start, _, rest = whole.rpartition(QUESTION)
        between, self.closing = rest.partition(ANSWER)[0], whole.rpartition(ANSWER)[2]
        # A template may add more before a finished answer, such as an empty reasoning block.
        asking = self._rendered(("user", QUESTION), add_generation_prompt=True).rpartition(QUESTION)[2]
        shared = commonprefix([between, asking])  # noqa: RUF071
        self.opening: str = shared if shared.strip() else between
        self.start_token: str = tokenizer.bos_token if whole.startswith(tokenizer.bos_token or QUESTION * 2) else ""
        self._role_tokens = [token for token in tokenizer.get_added_vocab() if token.strip() and token in whole]
        self.special_tokens = special_tokens(tokenizer) | {*self._role_tokens, *ROLE_MARKER.findall(whole)}
        hiding = f"<think></think>{HIDDEN}</think>{ANSWER}"
        self.tags_hide_text = HIDDEN not in self._rendered(("user", QUESTION), ("assistant", hiding))

    @cached_property
    def to_user(self) -> str:
        """What stands between an answer and the next question."""
        whole = self._rendered(("user", QUESTION), ("assistant", ANSWER), ("user", NEXT_QUESTION))
        return whole.rpartition(ANSWER)[2].partition(NEXT_QUESTION)[0]

    @cached_property
    def system(self) -> tuple[str, ...]:
        """What stands before and after a system prompt. Empty if one is refused, or only joined to the question."""
        try:
            before, found, after = self._rendered(("system", SYSTEM), ("user", QUESTION)).partition(SYSTEM)
        except InputError:
            return ()
        between = after.partition(QUESTION)[0]
        return (before, between) if found and between.strip() else ()

    def are_in(self, prompt: Text, response: Text) -> bool:
        """Whether plain strings have been through the template already. Beside a plain prompt, no response has."""
        if not isinstance(response, str) or not isinstance(prompt, str):
            return False
        opening = _squeezed(self.opening)
        if not opening or opening not in _squeezed(prompt + response):
            return False
        return not prompt.strip() or opening in _squeezed(prompt) or any(each in prompt for each in self._role_tokens)

    def _rendered(self, *turns: tuple[str, str], **options: bool) -> str:
        return render([{"role": role, "content": text} for role, text in turns], self._tokenizer, options)


def special_tokens(tokenizer: "PreTrainedTokenizerBase") -> set[str]:
    added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    return added | set(tokenizer.all_special_tokens)


def _squeezed(text: str) -> str:
    return "".join(text.split())
