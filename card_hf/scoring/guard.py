"""Keep a response's characters from steering the model that scores it. docs/reference.md has the rule."""

import regex
from transformers import PreTrainedTokenizerBase

from card_hf.data.answers import bare_turns
from card_hf.data.characters import visible_text
from card_hf.data.examples import join
from card_hf.data.messages import Message, Text, read_message
from card_hf.errors import InputError
from card_hf.scoring.chat import ANSWER, QUESTION
from card_hf.scoring.options import GUARDS

# Some templates write their role markers in ordinary tokens.
MARKER = regex.compile(r"<\|\w+\|>|\[/?INST\]")
REASONING_TAGS = {"<think>", "</think>"}
REASONING_TAG = regex.compile(r"</?think>")
# The one block with which a response may open. One that was cut short has no closing tag.
OPENING_BLOCK = regex.compile(r"(\s*<think>)(.*?)(</think>|\Z)", regex.DOTALL)
HIDDEN = "Zh"


class ResponseGuard:
    """At the level "tokens" a special token's text is only text. At "all", what a reader cannot see is dropped too.

    Some chat templates drop what stands before a reasoning tag. Under those, only an opening block keeps its tags.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, level: str) -> None:
        if level not in GUARDS:
            raise InputError(f"Unknown response_guard {level!r}; choose from {', '.join(GUARDS)}.")
        self.level = level

        def rendered(reply: str) -> str:
            return join([{"role": "user", "content": QUESTION}], reply, tokenizer) if tokenizer.chat_template else reply

        whole = rendered(ANSWER) if tokenizer.chat_template else ""
        self._tags_hide_text = HIDDEN not in rendered(f"<think></think>{HIDDEN}</think>{ANSWER}")
        self._drops_reasoning = HIDDEN not in rendered(f"<think>{HIDDEN}</think>{ANSWER}")
        self.stray_tag_count = self.unread_reasoning_count = 0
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
        if isinstance(response, list):
            if self.level == "none" and not self._tags_hide_text:
                return response
            return [self._message(read_message(message)) for message in response]
        if not isinstance(response, str):
            return response
        if not prompt and self._token.search(response):
            # A whole transcript: nothing says which of its turns the policy wrote.
            return response
        text, ending = self._split_ending(response)
        # A prompt that went through the template is closed as the template closes it. Any other gets its ending later.
        is_templated = isinstance(prompt, str) and self._token.search(prompt) is not None
        if self.level == "none":
            return response if is_templated else self._without_stray_tags(response)
        if is_templated:
            return self._text(text) + ending
        turns = bare_turns(prompt) if isinstance(prompt, str) else []
        return self._without_stray_tags(self._text(text), begun=turns[-1][1] if turns else "")

    def notes(self) -> list[str]:
        treatment = "behind which its chat template drops text" if self.level == "none" else "read as plain text"
        counts = {
            f"with a stray <think> or </think>, {treatment}": self.stray_tag_count,
            "with reasoning, which its chat template drops": self.unread_reasoning_count,
        }
        return [f"{count} {kind}" for kind, count in counts.items() if count]

    def _without_stray_tags(self, text: str, begun: str = "") -> str:
        """`begun` is the start of the reply, where the prompt has that. At the level "none" it only counts."""
        if not self._tags_hide_text:
            return text
        block = OPENING_BLOCK.match(whole := begun + text)
        opening, reasoning, closing = block.groups() if block else ("", "", "")
        answer = whole[block.end() :] if block else whole
        self.unread_reasoning_count += bool(self._drops_reasoning and closing and reasoning.strip())
        self.stray_tag_count += bool(REASONING_TAG.search(reasoning) or REASONING_TAG.search(answer))
        guarded = opening + REASONING_TAG.sub(_spaced, reasoning) + closing + REASONING_TAG.sub(_spaced, answer)
        return text if self.level == "none" else guarded[len(begun) :]

    def _split_ending(self, text: str) -> tuple[str, str]:
        """Of several endings in a row, the first."""
        if not (found := self._ending.match(text)):
            return text, ""
        first, *others = sorted(found.spans(1))
        return text[: first[0]], text[first[0] : others[0][0] if others else None]

    def _message(self, message: Message) -> Message:
        if self.level == "none":
            return message | {"content": self._without_stray_tags(message["content"])}
        guarded = {key: value if key in ("role", "tools") else self._strings(value) for key, value in message.items()}
        return guarded | {"content": self._without_stray_tags(self._text(self._split_ending(message["content"])[0]))}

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


def blank_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The usual tokens that hold white space alone."""
    blanks = [*filter(str.isspace, map(chr, range(128))), "\r\n", " \n"]
    runs = [blank * count for blank in blanks for count in range(1, 17)]
    found = {token for ids in tokenizer(runs, add_special_tokens=False)["input_ids"] for token in ids}
    return sorted(token for token in found if not tokenizer.decode([token]).strip())
