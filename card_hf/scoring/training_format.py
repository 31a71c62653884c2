"""The format in which a model is about to learn. A trainer tokenises by it and saves it, so scoring cannot differ."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from typing import Any

from jinja2 import TemplateError
from packaging.version import Version
from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.data.examples import Example
from card_hf.data.messages import TEMPLATE_KEYWORDS, TOOLS, read_message, with_template_inputs
from card_hf.data.templates import complete_tokenizer, render
from card_hf.model.modeling_card import CardPreTrainedModel
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.reading import InputFormat

# A stream of rows may never end.
MOST_STREAMED_ROWS = 1000


def trained_scorer(
    model: PreTrainedModel | PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: Iterable[Example],
    *,
    by_trl: bool = False,
) -> ModelScorer:
    """The scorer that reads these training examples as TRL's `RewardTrainer` does.

    A CARD model's config takes the format over. Save any other model's with `scorer.format.save`. Pass `by_trl` if TRL
    tokenises the rows itself, as it then loses the tools that a template does not know.
    """
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    first = list(itertools.islice(rest := iter(examples), 1))
    if not first:  # The rows came as token ids, which say nothing.
        return CardScorer(model, tokenizer) if isinstance(model, CardPreTrainedModel) else ModelScorer(model, tokenizer)
    options = _shared_template_options(itertools.chain(first, rest))
    if isinstance(model, CardPreTrainedModel):
        config = model.config
        config.chat_template_kwargs, config.response_guard = options, "all"
        # So that `forward` ignores trailing white space too.
        config.trailing_token_ids = sorted({*config.trailing_token_ids, *blank_token_ids(tokenizer)})
        return CardScorer(model, tokenizer)

    if as_chat := list in (type(first[0].prompt), type(first[0].response)):
        complete_tokenizer(tokenizer)
    input_format = InputFormat(
        as_chat=as_chat,
        text_pair=False,
        has_template=tokenizer.chat_template is not None,
        chat_template_kwargs=options,
        writes_out_tools=not by_trl,
        end_token=None if as_chat else tokenizer.eos_token or "",
        doubles_start_token=Version(version("trl")) < Version("1.21.dev0"),
    )
    return ModelScorer(model, tokenizer, input_format)


def examples_in_trl_rows(rows: Iterable[Mapping[str, Any]]) -> Iterator[Example]:
    """The chosen side of each row of a data set that TRL reads by itself."""
    for row in _bounded(rows):
        if "chosen" not in row:
            return
        chosen = row["chosen"]
        yield Example("", chosen if isinstance(chosen, str) else with_template_inputs(chosen, row))


def trl_reads_alike(rows: Iterable[Mapping[str, Any]], tokenizer: PreTrainedTokenizerBase | None) -> bool:
    """Whether TRL makes the same texts of these conversations as a scorer. Without the `tokenizer`, whether it must.

    TRL gives the template each message as it is stored. A scorer first joins its parts, decodes the arguments of its
    calls, and drops the nulls that Arrow has added.
    """

    def is_alike(row: Mapping[str, Any], side: str) -> bool:
        stored, keywords = row.get("prompt", []) + row[side], row.get(TEMPLATE_KEYWORDS) or {}
        if stored == list(map(read_message, stored)) and None not in keywords.values():
            return True
        ours = with_template_inputs(stored, row)
        assert isinstance(ours, list)
        return tokenizer is not None and render(ours, tokenizer, writes_out_tools=False) == (
            tokenizer.apply_chat_template(stored, tokenize=False, tools=ours[0].get(TOOLS), **keywords)
        )

    try:
        return all(is_alike(row, side) for row in _bounded(rows) for side in ("chosen", "rejected"))
    except (TemplateError, AttributeError, TypeError, ValueError):
        # Our reader then takes the row, or says what is wrong with it.
        return False


def blank_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The usual tokens that hold white space alone."""
    blanks = [*filter(str.isspace, map(chr, range(128))), "\r\n", " \n"]
    runs = [blank * count for blank in blanks for count in range(1, 17)]
    found = {token for ids in tokenizer(runs, add_special_tokens=False)["input_ids"] for token in ids}
    return sorted(token for token in found if not tokenizer.decode([token]).strip())


def _bounded(rows: Iterable[Mapping[str, Any]]) -> Iterable[Mapping[str, Any]]:
    return rows if hasattr(rows, "__len__") else itertools.islice(rows, MOST_STREAMED_ROWS)


def _shared_template_options(examples: Iterable[Example]) -> dict[str, Any]:
    """The `chat_template_kwargs` on which all rows agree."""
    shared = None
    for example in examples:
        conversation = example.prompt or example.response
        own = {} if isinstance(conversation, str) else conversation[0].get("chat_template_kwargs", {})
        shared = own if shared is None else {name: value for name, value in shared.items() if own.get(name) == value}
        if not shared:
            break
    return dict(shared or {})
