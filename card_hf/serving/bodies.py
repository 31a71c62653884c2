"""From a request's body to the examples to score, within the limits on one request."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from card_hf.data.examples import Example, checked
from card_hf.data.messages import TEMPLATE_INPUTS, TOOLS, Text, defines_tools, read_text, with_template_inputs
from card_hf.data.rows import check_depth
from card_hf.errors import InputError
from card_hf.scoring.scorer import examples_of
from card_hf.serving.access import Refusal
from card_hf.serving.batcher import characters
from card_hf.serving.models import ModelFacts
from card_hf.serving.options import ServerOptions
from card_hf.serving.queries import read_query

# Parsing cannot be interrupted, so a body's values are counted first. Real messages have more bytes for each.
BYTES_PER_VALUE, VALUES_ALWAYS_ALLOWED = 16, 2**20
# What OpenRLHF, verl and TRL call a row's right answer.
LABEL_NAMES = ("labels", "ground_truth", "solution")


class Body(BaseModel):
    @abstractmethod
    def examples(self, model: ModelFacts) -> list[Example]: ...


class ScoreBody(Body):
    """Any other field is a column for a reward function, with an entry for each response."""

    model_config = ConfigDict(extra="allow")

    prompts: list[Text | None] | None = Field(None, fail_fast=True)
    responses: list[Text] = Field(validation_alias=AliasChoices("responses", "completions"), fail_fast=True)

    def examples(self, model: ModelFacts) -> list[Example]:
        for name, values in (columns := self.model_extra or {}).items():
            # A misspelt `prompts` would otherwise be scored as none.
            if model.columns is None or name == "prompt":
                raise InputError(f"{name:.80}: the model takes no such field.")
            if not isinstance(values, list) or len(values) != len(self.responses):
                raise InputError(f"{name:.80}: a column must be a list with an entry for each response.")
        prompts = [_read(prompt or "", "a prompt") for prompt in _one_each(self.prompts, self.responses, "prompts")]
        return examples_of(prompts, [_read(response, "a response") for response in self.responses], columns)


class OpenRLHFBody(Body):
    query: list[str] = Field(fail_fast=True)
    prompts: list[str | None] | None = Field(None, fail_fast=True)
    labels: Any = None

    def examples(self, model: ModelFacts) -> list[Example]:
        pairs = zip(self.query, _one_each(self.prompts, self.query, "prompts"), strict=True)
        sides = [
            read_query(checked(query), checked(prompt or ""), model.policy, model.template) for query, prompt in pairs
        ]
        has_labels = model.columns is not None and self.labels is not None
        columns = _with_labels({}, _one_each(self.labels, self.query, "labels"), model) if has_labels else {}
        return examples_of([side[0] for side in sides], [side[1] for side in sides], columns)


class VerlBody(Body):
    """The arguments of verl's `compute_score` for one rollout, and its prompt."""

    prompt: Text
    solution_str: str
    ground_truth: Any = None
    data_source: Any = None
    extra_info: Any = None

    def examples(self, model: ModelFacts) -> list[Example]:
        others = {"data_source": [self.data_source], "extra_info": [self.extra_info]}
        columns = {} if model.columns is None else _with_labels(others, [self.ground_truth], model)
        return examples_of([_read(self.prompt, "a prompt")], [self.solution_str], columns)


class ClassifyBody(Body):
    input: str | Annotated[list[str], Field(fail_fast=True)]
    model: str | None = None
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))

    def examples(self, model: ModelFacts) -> list[Example]:
        return [Example("", text) for text in ([self.input] if isinstance(self.input, str) else self.input)]


Kind = TypeVar("Kind", bound=Body)


def read_body(
    content: bytearray, kind: type[Kind], model: ModelFacts, options: ServerOptions
) -> tuple[Kind, list[Example], list[int]]:
    """The body, its examples, and how many characters each has."""
    most_values = max(options.max_request_bytes // BYTES_PER_VALUE, VALUES_ALWAYS_ALLOWED)
    if len(content) > most_values and _count_values(content, most_values) > most_values:
        raise Refusal(413, f"A request may have {most_values:,} JSON values. Send fewer texts or messages.")
    try:
        body = kind.model_validate(json.loads(content.decode("utf-8-sig")))
        # Each list in a body has one entry for each text. Only verl's body is a single rollout.
        count = 1 if kind is VerlBody else max((len(each) for _, each in body if isinstance(each, list)), default=1)
        if count > (most := options.max_request_texts):
            raise Refusal(413, f"A request may have {most:,} texts. Send fewer, or raise --max_request_texts.")
        examples = body.examples(model)
    except ValidationError as error:
        # Its own message repeats the body.
        faults = (f"{'.'.join(map(str, each['loc'])) or 'body':.80}: {each['msg']}" for each in error.errors()[:3])
        raise InputError("; ".join(faults)) from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        # Such as JSON that is broken or nested too deeply, here or inside a string, or a role that is a list.
        raise InputError(f"Cannot read the body: {error!s:.500}") from None
    for example in examples:
        checked(example.prompt_text + example.response_text)
        if missing := [name for name in model.columns or () if name not in example.columns]:
            raise InputError(f"The function needs a column {missing[0]!r}, which the request does not have.")
    lengths = list(map(characters, examples))
    if model.reads_whole_texts and max(lengths, default=0) > (most := options.max_text_characters):
        raise Refusal(413, f"A text may have {most:,} characters. Raise --max_text_characters.")
    return body, examples, lengths


def _count_values(content: bytearray, most: int) -> int:
    """Outside of strings, a comma, a colon or a bracket stands before each key and each value."""
    between_strings = bytes(content).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * most)[::2]
    return sum(map(b"".join(between_strings).count, b",:["))


def _with_labels(columns: dict[str, Any], labels: Sequence[Any], model: ModelFacts) -> dict[str, Any]:
    """If the function needs the labels under none of the usual names, they are the first column that it lacks."""
    lacking = [name for name in model.columns or () if name not in columns]
    own_name = lacking[:1] if set(lacking).isdisjoint(LABEL_NAMES) else []
    return columns | dict.fromkeys([*LABEL_NAMES, *own_name], labels)


def _read(value: Any, name: str) -> Text:
    if isinstance(text := read_text(value, name), str):
        return text
    check_depth(text)
    # A chat template takes whatever stands there as the tools' definitions.
    inputs = {name: text[0].pop(name, None) for name in TEMPLATE_INPUTS}
    if inputs[TOOLS] and not defines_tools(inputs[TOOLS]):
        raise InputError(f"{TOOLS!r} must be a list of definitions.")
    return with_template_inputs(text, inputs)


def _one_each(values: Any, texts: Sequence[Any], name: str) -> list[Any]:
    if values is not None and (not isinstance(values, list) or len(values) != len(texts)):
        raise InputError(f"{name} must be a list with an entry for each of the {len(texts)} texts.")
    return values or [None] * len(texts)
