"""A conversation as the string that a model reads."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from card_hf.data.messages import TEMPLATE_KEYWORDS, TOOLS, Messages, read_message, written_out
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
