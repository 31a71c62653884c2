"""From a request's body to prompts and responses, within the limits on one request."""

import asyncio
import json
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Request
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from card_hf.commands.serve.settings import ServeOptions
from card_hf.data.examples import Example, checked
from card_hf.data.messages import TOOLS, Text, read_text, with_tools
from card_hf.data.row_stream import check_depth
from card_hf.errors import InputError
from card_hf.scoring.scorer import BaseScorer, examples_of
from card_hf.serving.access import Refusal
from card_hf.serving.batcher import characters
from card_hf.serving.queries import PolicyFormat, split_query

# A larger body is read in a thread, as the event loop would answer nobody meanwhile.
MOST_BYTES_IN_THE_LOOP = 2**14
# Parsing cannot be interrupted, so a body's values are counted first. Real messages have more bytes for each.
BYTES_PER_VALUE, VALUES_ALWAYS_ALLOWED = 16, 2**20


class Body(BaseModel):
    @property
    @abstractmethod
    def texts(self) -> Sequence[Any]: ...

    @abstractmethod
    def sides(self, policy: PolicyFormat | None) -> list[tuple[Text, Text]]:
        """Each text's prompt and response."""

    def columns(self, scorer: BaseScorer) -> dict[str, Any]:
        """What a reward function gets beside them."""
        return {}


class ScoreBody(Body):
    """Any other field is a column for a reward function, with an entry for each response."""

    model_config = ConfigDict(extra="allow")

    prompts: list[Text | None] | None = Field(None, fail_fast=True)
    responses: list[Text] = Field(validation_alias=AliasChoices("responses", "completions"), fail_fast=True)

    @property
    def texts(self) -> Sequence[Text]:
        return self.responses

    def sides(self, policy: PolicyFormat | None) -> list[tuple[Text, Text]]:
        pairs = _paired(self.prompts, self.responses)
        sides = [[_read(prompt or "", "a prompt"), _read(response, "a response")] for prompt, response in pairs]
        check_depth(sides)
        return [(prompt, response) for prompt, response in sides]

    def columns(self, scorer: BaseScorer) -> dict[str, Any]:
        for name, values in (columns := self.model_extra or {}).items():
            # A misspelt `prompts` would otherwise be scored as none.
            if scorer.required_columns is None or name == "prompt":
                raise InputError(f"{name:.80}: the model takes no such field.")
            if not isinstance(values, list) or len(values) != len(self.responses):
                raise InputError(f"{name:.80}: a column must be a list with an entry for each response.")
        return columns


class OpenRLHFBody(Body):
    query: list[str] = Field(fail_fast=True)
    prompts: list[str | None] | None = Field(None, fail_fast=True)
    labels: Any = None

    @property
    def texts(self) -> Sequence[str]:
        return self.query

    def sides(self, policy: PolicyFormat | None) -> list[tuple[Text, Text]]:
        read = split_query if policy is None else policy.read
        return [read(checked(query), prompt and checked(prompt)) for prompt, query in _paired(self.prompts, self.query)]

    def columns(self, scorer: BaseScorer) -> dict[str, Any]:
        """OpenRLHF sends only one, so it also stands for the first that the function needs."""
        names = () if scorer.required_columns is None else ("labels", *scorer.required_columns[:1])
        return dict.fromkeys(names, self.labels)


class ClassifyBody(Body):
    input: str | Annotated[list[str], Field(fail_fast=True)]
    model: str | None = None
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))

    @property
    def texts(self) -> Sequence[str]:
        return [self.input] if isinstance(self.input, str) else self.input

    def sides(self, policy: PolicyFormat | None) -> list[tuple[Text, Text]]:
        return [("", text) for text in self.texts]


Kind = TypeVar("Kind", bound=Body)


@dataclass(frozen=True)
class ReadRequest(Generic[Kind]):
    body: Kind
    examples: list[Example]
    lengths: list[int]  # in characters


class BodyReader:
    def __init__(self, options: ServeOptions, policy: PolicyFormat | None, scorer: BaseScorer) -> None:
        self._options, self._policy, self._scorer = options, policy, scorer
        # One, as each further thread would slow the event loop and the scorer.
        self._thread = ThreadPoolExecutor(1)

    async def read(self, request: Request, kind: type[Kind]) -> ReadRequest[Kind]:
        # A web page can post any other type to a loopback address.
        if not request.headers.get("content-type", "").partition(";")[0].strip().casefold().endswith("json"):
            raise Refusal(422, "The Content-Type must be application/json.")
        if len(content := await request.body()) <= MOST_BYTES_IN_THE_LOOP:
            return self._read(content, kind)
        return await asyncio.wrap_future(self._thread.submit(self._read, content, kind))

    def _read(self, content: bytes, kind: type[Kind]) -> ReadRequest[Kind]:
        most_texts, most_characters = self._options.max_request_texts, self._options.max_text_characters
        most_values = max(self._options.max_request_bytes // BYTES_PER_VALUE, VALUES_ALWAYS_ALLOWED)
        if _has_more_values(content, most_values):
            raise Refusal(413, f"A request may have {most_values:,} JSON values. Send fewer texts or messages.")
        try:
            body = kind.model_validate(json.loads(content.decode("utf-8-sig")))
            if len(body.texts) > most_texts:
                raise Refusal(
                    413, f"A request may have {most_texts:,} texts. Send fewer, or raise --max_request_texts."
                )
            sides = body.sides(self._policy)
        except ValidationError as error:
            # Its own message repeats the body.
            faults = (f"{'.'.join(map(str, each['loc'])) or 'body':.80}: {each['msg']}" for each in error.errors()[:3])
            raise InputError("; ".join(faults)) from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            # Such as JSON that is broken or nested too deeply, here or inside a string, or a role that is a list.
            raise InputError(f"Cannot read the body: {error!s:.300}") from None
        examples = examples_of([side[0] for side in sides], [side[1] for side in sides], body.columns(self._scorer))
        for example in examples:
            self._scorer.check_columns(example.columns)
            checked(example.prompt_text + example.response_text)
        lengths = list(map(characters, examples))
        if self._scorer.reads_whole_texts and max(lengths, default=0) > most_characters:
            raise Refusal(413, f"A text may have {most_characters:,} characters. Raise --max_text_characters.")
        return ReadRequest(body, examples, lengths)


def _has_more_values(content: bytes, most: int) -> bool:
    """Outside of strings, a comma, a colon or a bracket stands before each key and each value."""
    if len(content) <= most:
        return False
    between_strings = content.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * most)[::2]
    return sum(map(b"".join(between_strings).count, b",:[")) > most


def _read(value: Any, name: str) -> Text:
    text = read_text(value, name)
    if isinstance(text, str):
        return text
    # A chat template takes whatever stands there as the tools' definitions.
    return with_tools(text, text[0].pop(TOOLS, None))


def _paired(prompts: Sequence[Any] | None, texts: Sequence[Any]) -> list[tuple[Any, Any]]:
    if prompts is not None and len(prompts) != len(texts):
        raise InputError(f"Got {len(prompts)} prompts for {len(texts)} texts.")
    return list(zip(prompts or [None] * len(texts), texts, strict=True))
