"""OpenRLHF's query, which is the policy's decoded tokens, as a prompt and a response that any reward model can read."""

import os
import re
from os.path import commonprefix

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from card_hf.data.messages import Messages, Text
from card_hf.errors import loading
from card_hf.scoring.vocabulary import load_tokenizer

SYSTEM, QUESTION, ANSWER, NEXT_QUESTION = "Zs", "Zq", "Zr", "Zt"
# A shorter overlap with the prompt's end could be chance.
SHORTEST_OVERLAP = 8


def split_query(query: str, prompt: str | None) -> tuple[str, str]:
    """The query's part up to its prompt's end, and the rest. The first is empty if the prompt is not found.

    Decoding may change the white space, and OpenRLHF cuts the start off a long prompt.
    """
    if not prompt or query.startswith(prompt):
        return prompt or "", query[len(prompt or "") :]
    squeezed, wanted = "".join(query.split()), "".join(prompt.split())
    kept = squeezed.find(wanted) + len(wanted) if wanted in squeezed else _overlap(wanted, squeezed)
    if not kept:
        return "", query
    end = next(mark for count, mark in enumerate(re.finditer(r"\S", query), start=1) if count == kept).end()
    gap = prompt[len(prompt.rstrip()) :]
    end += len(commonprefix([gap, query[end : end + len(gap)]]))  # noqa: RUF071
    return query[:end], query[end:]


def _overlap(prompt: str, query: str) -> int:
    """The length of the longest end of the prompt with which the query starts."""
    start = prompt.find(query[:SHORTEST_OVERLAP], max(len(prompt) - len(query), 1))
    if start < 0 or query.startswith(prompt[start:]):
        return 0 if start < 0 else len(prompt) - start
    # Knuth, Morris and Pratt's table, as trying each start in turn takes hours on a long, repetitive prompt.
    joined, borders = [*query[: len(prompt) - start], None, *prompt[start:]], [0]
    for character in joined[1:]:
        border = borders[-1]
        while border and joined[border] != character:
            border = borders[border - 1]
        borders.append(border + (joined[border] == character))
    return borders[-1] if borders[-1] >= SHORTEST_OVERLAP else 0


class PolicyFormat:
    """What a policy's chat template puts around the turns, found by rendering short conversations."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        tokens = sorted(special | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._start = re.compile(rf"(?:\s*{re.escape(tokenizer.bos_token)})*" if tokenizer.bos_token else "")
        self.has_template = tokenizer.chat_template is not None
        if not self.has_template:
            return

        def rendered(*turns: tuple[str, str]) -> str:
            messages = [{"role": role, "content": content} for role, content in turns]
            return self._without_start(
                tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            )

        opening, _, asking = rendered(("user", QUESTION)).rpartition(QUESTION)
        later = rendered(("user", QUESTION), ("assistant", ANSWER), ("user", NEXT_QUESTION)).rpartition(QUESTION)[2]
        replying, _, later = later.partition(ANSWER)
        self._opening, self._to_user = _loosely(opening), _loosely(later.partition(NEXT_QUESTION)[0])
        # A template may open a reasoning block only for the turn that is to be written.
        shared = commonprefix([asking, replying])  # noqa: RUF071
        self._to_assistant = _loosely(shared or replying)
        self._system: tuple[re.Pattern[str], ...] = ()
        try:
            before, found, after = rendered(("system", SYSTEM), ("user", QUESTION)).partition(SYSTEM)
        except TemplateError:
            return
        between = after.partition(QUESTION)[0]
        # Where a template only joins the system prompt to the question, the two cannot be parted.
        self._system = (_loosely(before), _loosely(between)) if found and between.strip() else ()

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *, trust_remote_code: bool = False) -> "PolicyFormat":
        with loading(name):
            return cls(load_tokenizer(name, trust_remote_code=trust_remote_code))

    def read(self, query: str, prompt: str | None) -> tuple[Text, Text]:
        """Without the policy's special tokens, role markers and default system prompt."""
        asked, response = split_query(query, prompt)
        replies = list(self._to_assistant.finditer(query)) if self.has_template else []
        if asked and prompt and replies and self._to_assistant.search(prompt):
            # The prompt says where the response starts, so a turn that the policy forged stays a part of it.
            asked = prompt
        elif replies and (not asked or self._opening.match(self._without_start(query)) or self._special.search(asked)):
            reply = next((each for each in replies if asked and each.end() >= len(asked)), replies[-1])
            asked, response = query[: reply.end()], query[reply.end() :]
        else:
            return self._plain(asked), self._plain(response)
        *turns, begun = self._to_assistant.split(self._without_start(asked))
        # What the prompt has after its last role marker, such as an opening tag, belongs to the reply.
        return self._messages(turns), [{"role": "assistant", "content": self._plain(begun + response)}]

    def _messages(self, turns: list[str]) -> Messages:
        first, found = turns[0], []
        # Without a default system prompt, the opening may be no more than the start of a turn.
        if opening := self._opening.match(first):
            first = first[opening.end() :]
        if self._system and (start := self._system[0].match(turns[0])):
            system, *rest = self._system[1].split(turns[0][start.end() :], maxsplit=1)
            if rest and (not opening or len(rest[0]) < len(first)):
                first, found = rest[0], [("system", system)]
        found.append(("user", first))
        for turn in turns[1:]:
            found += zip(("assistant", "user"), self._to_user.split(turn, maxsplit=1), strict=False)
        return [{"role": role, "content": self._plain(content)} for role, content in found]

    def _plain(self, text: str) -> str:
        return self._special.sub("", text)

    def _without_start(self, text: str) -> str:
        return self._start.sub("", text, count=1)


def _loosely(marker: str) -> re.Pattern[str]:
    """Decoding may add or drop white space between a marker's tokens. What stands around the marker is content."""
    inner = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", marker)))
    before, after = marker[: len(marker) - len(marker.lstrip())], marker[len(marker.rstrip()) :]
    return re.compile(
        f"(?:{re.escape(before)})?{inner}(?:{re.escape(after)})?" if inner else re.escape(marker) or "(?!)"
    )
