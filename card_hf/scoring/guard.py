"""Keep a response's characters from steering the model that scores it. docs/reference.md has the rule."""

from collections import Counter

import regex
from transformers import PreTrainedTokenizerBase

from card_hf.data.characters import visible_text
from card_hf.data.examples import bare_turns
from card_hf.data.messages import Message, Text, read_message
from card_hf.data.templates import TemplateMarkers, special_tokens
from card_hf.errors import InputError
from card_hf.scoring.options import GUARDS

REASONING_TAG = regex.compile(r"</?think>")
# The one block with which a response may open. One that was cut short has no closing tag.
OPENING_BLOCK = regex.compile(r"(\s*<think>)(.*?)(</think>|\Z)", regex.DOTALL)
# These are not the policy's words.
UNGUARDED_FIELDS = ("role", "tools", "chat_template_kwargs")


class ResponseGuard:
    """At the level "tokens" a special token's text is only text. At "all", what a reader cannot see is dropped too.

    Some chat templates drop what stands before a reasoning tag. Under those, only an opening block keeps its tags.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, markers: TemplateMarkers | None, level: str) -> None:
        if level not in GUARDS:
            raise InputError(f"Unknown response_guard {level!r}; choose from {', '.join(GUARDS)}.")
        self.level = level
        self._tags_hide_text = markers is not None and markers.tags_hide_text
        harmless = {tokenizer.unk_token, tokenizer.mask_token} - {tokenizer.eos_token, tokenizer.bos_token}
        special = (markers.special_tokens if markers else special_tokens(tokenizer)) - harmless
        tokens = {token for token in special if len(token.strip()) > 1 and not REASONING_TAG.fullmatch(token)}
        self._token = regex.compile(r"\L<tokens>", tokens=tokens or ["\0\0"])
        closing = markers.closing.strip() if markers else ""
        endings = {closing, *self._token.findall(closing), tokenizer.eos_token, tokenizer.sep_token} - {"", None}
        self._ending = regex.compile(r"(?:\s*(\L<endings>))+\s*", regex.REVERSE, endings=endings or ["\0\0"])

    def __call__(self, prompt: Text, response: Text, counts: Counter[str]) -> Text:
        """The response as the model is to read it. Stray reasoning tags are added to `counts`."""
        if isinstance(response, list):
            return [self._message(read_message(message), counts) for message in response]
        # In a whole transcript, nothing says which of its turns the policy wrote.
        if not isinstance(response, str) or (not prompt and self._token.search(response)):
            return response
        text, ending = self._split_ending(response)
        # A prompt that went through the template is closed as the template closes it. Any other gets its ending later.
        if isinstance(prompt, str) and self._token.search(prompt):
            return response if self.level == "none" else self._text(text) + ending
        turns = bare_turns(prompt) if isinstance(prompt, str) else []
        return self._reply(response, counts, begun=turns[-1][1] if turns else "")

    def _reply(self, text: str, counts: Counter[str], begun: str = "") -> str:
        """`begun` is the start of the reply, where the prompt has that."""
        text = text if self.level == "none" else self._text(self._split_ending(text)[0])
        if not self._tags_hide_text:
            return text
        block = OPENING_BLOCK.match(whole := begun + text)
        opening, reasoning, closing = block.groups() if block else ("", "", "")
        answer = whole[block.end() :] if block else whole
        guarded = opening + REASONING_TAG.sub(_spaced, reasoning) + closing + REASONING_TAG.sub(_spaced, answer)
        treatment = "behind which its chat template drops text" if self.level == "none" else "read as plain text"
        counts[f"with a stray <think> or </think>, {treatment}"] += guarded != whole
        return text if self.level == "none" else guarded[len(begun) :]

    def _split_ending(self, text: str) -> tuple[str, str]:
        """Of several endings in a row, the first."""
        if not (found := self._ending.match(text)):
            return text, ""
        first, *others = sorted(found.spans(1))
        return text[: first[0]], text[first[0] : others[0][0] if others else None]

    def _message(self, message: Message, counts: Counter[str]) -> Message:
        kept = message.keys() if self.level == "none" else UNGUARDED_FIELDS
        guarded = {key: value if key in kept else self._strings(value) for key, value in message.items()}
        return guarded | {"content": self._reply(message["content"], counts)}

    def _strings(self, value: object) -> object:
        """Reasoning and the arguments of a call are the policy's words too."""
        if isinstance(value, dict):
            return {self._strings(key): self._strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._strings, value))
        return self._defused(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str:
        # In this order, as taking a character out can complete a token.
        return self._defused(visible_text(text) if self.level == "all" else text)

    def _defused(self, text: str) -> str:
        return str(self._token.sub(_spaced, text))


def _spaced(token: regex.Match[str]) -> str:
    return f"{token[0][0]} {token[0][1:]}"
