import json

import pytest
from transformers import AutoTokenizer

import card_hf
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs
from card_hf.data.templates import PLAIN_CHAT_TEMPLATE, join
from tests import tiny

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
ASK = [{"role": "user", "content": "Where?"}]


def call(place, as_json=False):
    arguments = json.dumps({"in": place}) if as_json else {"in": place}
    return [
        {
            "role": "assistant",
            "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": arguments}}],
        }
    ]


ROW = {"prompt": ASK, "chosen": call("water"), "rejected": call("bread", as_json=True), "tools": TOOLS}
SHARE_GPT = {
    "conversations": [{"from": "human", "value": "Where?"}],
    "chosen": {"from": "function_call", "value": json.dumps({"name": "look", "arguments": {"in": "water"}})},
    "rejected": {"from": "gpt", "value": "No."},
    "tools": json.dumps(TOOLS),
}


@pytest.mark.parametrize("row", [ROW, SHARE_GPT])
def test_the_plain_template_renders_tools_and_calls_as_it_does_for_trl(backbone, row):
    tokenizer = AutoTokenizer.from_pretrained(backbone("gpt2"), chat_template=PLAIN_CHAT_TEMPLATE)
    (pair,) = read_pairs(load_rows([row]))
    text = join(pair.chosen.prompt, pair.chosen.response, tokenizer)
    assert (
        text == f'\n\nSystem: Tools: {json.dumps(TOOLS)}\n\nHuman: Where?\n\nAssistant: \nCall: look({{"in": "water"}})'
    )
    assert text == tokenizer.apply_chat_template(ASK + call("water"), tools=TOOLS, tokenize=False)


def test_a_template_that_knows_no_tools_gets_them_written_out(backbone):
    (pair,) = read_pairs(load_rows([ROW]))
    text = join(pair.rejected.prompt, pair.rejected.response, AutoTokenizer.from_pretrained(backbone("llama")))
    assert text.count(json.dumps(TOOLS)) == text.count('look({"in": "bread"})') == 1


@pytest.mark.parametrize("kind", ["card", "stock"])
def test_calls_and_tools_move_the_score_in_the_reward_function_as_in_the_readers(saved_model, classifier, kind):
    scorer = card_hf.load_scorer(saved_model("gpt2") if kind == "card" else classifier("llama", pad_token_id=2))
    (pair,) = read_pairs(load_rows([ROW]))
    read = scorer.score([pair.chosen.prompt] * 2, [pair.chosen.response, pair.rejected.response])
    given = scorer([ASK] * 3, [ROW["chosen"], ROW["rejected"], ROW["chosen"]], tools=[TOOLS, json.dumps(TOOLS), None])
    assert given[:2] == pytest.approx(read, abs=1e-5)
    assert len(set(given)) == 3


def test_training_and_its_audit_keep_sides_that_are_only_a_call(quick, tmp_path):
    rows = [tiny.as_chat(row) | {"tools": TOOLS} for row in tiny.pairs(16)]
    rows = [row | {"chosen": call("water")} if index % 2 else row for index, row in enumerate(rows)]
    result = card_hf.train(rows, ["length", "sycophancy"], output_dir=tmp_path, strength=1, **quick)
    assert result.summary.counts["training pairs"] + result.report.pairs == 16
