"""What a chat template puts around the turns, and plain strings as turns."""

import re
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING

from card_hf.data.answers import bare_turns
from card_hf.data.messages import Text, as_messages
from card_hf.data.templates import render
from card_hf.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Stand-ins for the turns' texts, which no template has of its own.
SYSTEM, QUESTION, ANSWER, NEXT_QUESTION, HIDDEN = "Zs", "Zq", "Zr", "Zt", "Zh"
# Some templates write their role markers in ordinary tokens.
ROLE_MARKER = re.compile(r"<\|\w+\|>|\[/?INST\]")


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
