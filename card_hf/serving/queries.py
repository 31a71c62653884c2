"""OpenRLHF's query, which is the policy's decoded tokens, as a prompt and a response that any reward model can read."""

import bisect
import re
from contextlib import suppress
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from card_hf.data.examples import ENDING
from card_hf.data.messages import Messages, Text
from card_hf.data.templates import TemplateMarkers, special_tokens
from card_hf.errors import InputError
from card_hf.serving.access import Refusal

# A shorter overlap with the prompt's end could be chance.
SHORTEST_OVERLAP = 8
# How a prompt in any chat template starts or ends: with a token such as <|user|>, or with a role in tags.
TOKEN_AT_START = re.compile(
    r"\s*(?:<s>\s*)?(?:[<\[][|\uff5c]|<\w+\|>|<bos>|<start_of_turn>|\[(?:INST|SYSTEM_PROMPT)\])"
)
ROLE_AT_END = re.compile(
    r"(?:(?:[>\]|\uff5c](?i:assistant)|>model|\[/INST\])\W*(?:<[^<>\s]+>\s*)*|(?:\|>|<AI>|<reserved_\d+>)\s*)\Z"
)
# Roles in plain words. Only a chat model needs them turned into its own.
WORD_ROLE = re.compile(r"\A\s*(?:<s>)?(?:Human|User|USER|### Instruction):|(?:Assistant|ASSISTANT|### Response):\s*\Z")


class ChatFormat:
    """Reads text that a tokenizer decoded. `reads_chat` is for a reward model that puts plain texts in its template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, reads_chat: bool = False) -> None:
        tokens = sorted(special_tokens(tokenizer), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._start = re.compile(rf"(?:\s*{re.escape(tokenizer.bos_token)})*" if tokenizer.bos_token else "")
        self.reads_chat, self._has_template = reads_chat, tokenizer.chat_template is not None
        if self._has_template:
            markers = TemplateMarkers(tokenizer)
            self._opening = _loosely(self._without_start(markers.start))
            self._to_assistant, self._to_user = _loosely(markers.opening), _loosely("")
            with suppress(InputError):  # A reward model's template may take one question only.
                self._to_user = _loosely(markers.to_user)
            self._system = [_loosely(self._without_start(marker)) for marker in markers.system]

    def read(self, query: str, prompt: str | None) -> tuple[Text, Text]:
        """Without special tokens, role markers and default system prompt. Strings, if it is not in the template."""
        asked, response = split_query(query, prompt)
        replies = list(self._to_assistant.finditer(query)) if self._has_template else []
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


def read_query(query: str, prompt: str, policy: ChatFormat | None, own: ChatFormat | None) -> tuple[Text, Text]:
    """`own` is the reward model's format. Only the prompt can get a query refused, never what the policy wrote."""
    known, reads_chat = policy or own, own is not None and own.reads_chat
    sides = asked, response = known.read(query, prompt) if known else ("", "")
    is_known = isinstance(asked, list)
    if policy is not None:
        is_foreign = isinstance(asked, str) and _is_templated(asked or str(response))
    elif isinstance(asked, list) and reads_chat:
        # Templates may share some of their markers. The others are then left around a turn.
        is_foreign = any(TOKEN_AT_START.match(turn["content"]) or ENDING.match(turn["content"]) for turn in asked)
    else:
        asked, response = split_query(query, prompt)
        has_word_roles = reads_chat and WORD_ROLE.search(asked or query) is not None
        is_foreign = not is_known and (has_word_roles or _is_templated(asked or query))
        # The policy's end token is no part of its answer.
        sides = asked, response[: ending.start()] if (ending := ENDING.match(response)) else response
    if is_foreign:
        raise Refusal(
            422, "A query is in a chat template that the server cannot read. Pass the right --policy_tokenizer."
        )
    return sides


def _is_templated(prompt: str) -> bool:
    return bool(TOKEN_AT_START.match(prompt) or ROLE_AT_END.search(prompt[-200:]))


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
    """The length of the longest start of the query that occurs in the prompt, if the prompt ends with it."""
    length = bisect.bisect(range(1, len(query) + 1), False, key=lambda length: query[:length] not in prompt)
    return length if length >= SHORTEST_OVERLAP and prompt.endswith(query[:length]) else 0


def _loosely(marker: str) -> re.Pattern[str]:
    """Decoding may add or drop white space between a marker's tokens. What stands around the marker is content."""
    inner = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", marker)))
    before, after = marker[: len(marker) - len(marker.lstrip())], marker[len(marker.rstrip()) :]
    return re.compile(
        f"(?:{re.escape(before)})?{inner}(?:{re.escape(after)})?" if inner else re.escape(marker) or "(?!)"
    )
