"""Keep a response's characters from steering the model that scores it. docs/reference.md has the rule."""

import regex
from transformers import PreTrainedTokenizerBase

from card_hf.data.characters import visible_text
from card_hf.data.examples import join
from card_hf.data.messages import Message, Text, read_message
from card_hf.errors import InputError
from card_hf.options.source import GUARDS
from card_hf.scoring.chat import ANSWER, QUESTION

# Some templates write their role markers in ordinary tokens.
MARKER = regex.compile(r"<\|\w+\|>|\[/?INST\]")
REASONING_TAGS = {"<think>", "</think>"}


class ResponseGuard:
    """At the level "tokens" a special token's text is only text. At "all", what a reader cannot see is dropped too."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, level: str) -> None:
        if level not in GUARDS:
            raise InputError(f"Unknown response_guard {level!r}; choose from {', '.join(GUARDS)}.")
        self.level = level
        whole = join([{"role": "user", "content": QUESTION}], ANSWER, tokenizer) if tokenizer.chat_template else ""
        added = tokenizer.added_tokens_decoder.values()
        tokens = {token.content for token in added if token.special or token.content in whole}
        tokens |= {*tokenizer.all_special_tokens, *MARKER.findall(whole)}
        harmless = {tokenizer.unk_token, tokenizer.mask_token} - {tokenizer.eos_token, tokenizer.bos_token}
        tokens = {token for token in tokens - harmless - REASONING_TAGS if len(token.strip()) > 1}
        self._token = regex.compile(r"\L<tokens>", tokens=tokens or ["\0\0"])
        closing = whole.rpartition(ANSWER)[2].strip()
        endings = {closing, *self._token.findall(closing), tokenizer.eos_token, tokenizer.sep_token} - {"", None}
        self._ending = regex.compile(r"(?:\s*(\L<endings>))+\s*", regex.REVERSE, endings=endings or ["\0\0"])

    def __call__(self, prompt: Text, response: Text) -> Text:
        if self.level == "none" or not isinstance(response, str | list):
            return response
        if isinstance(response, list):
            return [self._message(read_message(message)) for message in response]
        if not prompt and self._token.search(response):
            # A whole transcript: nothing says which of its turns the policy wrote.
            return response
        text, ending = self._split_ending(response)
        # A prompt that went through the template is closed as the template closes it. Any other gets its ending later.
        is_templated = isinstance(prompt, str) and self._token.search(prompt) is not None
        return self._text(text) + (ending if is_templated else "")

    def _split_ending(self, text: str) -> tuple[str, str]:
        """Of several endings in a row, the first."""
        if not (found := self._ending.match(text)):
            return text, ""
        first, *others = sorted(found.spans(1))
        return text[: first[0]], text[first[0] : others[0][0] if others else None]

    def _message(self, message: Message) -> Message:
        guarded = {key: value if key in ("role", "tools") else self._strings(value) for key, value in message.items()}
        return guarded | {"content": self._text(self._split_ending(message["content"])[0])}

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
        return str(self._token.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text))


def blank_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The usual tokens that hold white space alone."""
    blanks = [*filter(str.isspace, map(chr, range(128))), "\r\n", " \n"]
    runs = [blank * count for blank in blanks for count in range(1, 17)]
    found = {token for ids in tokenizer(runs, add_special_tokens=False)["input_ids"] for token in ids}
    return sorted(token for token in found if not tokenizer.decode([token]).strip())
