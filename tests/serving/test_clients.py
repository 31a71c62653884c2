import asyncio
import importlib.util
import itertools
import json
import os
import re
import socket
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import card_hf
from card_hf import InputError
from card_hf.commands.main import main
from tests import tiny
from tests.auditing.scorers import numbered
from tests.processes import ROOT, run_python
from tests.serving.calls import CARD_MODEL, lengths
from tests.serving.test_queries import ASK, LLAMA, QWEN, policy_tokenizer, reply

OPENRLHF_FILE, VERL_FILE = ROOT / "recipes/openrlhf_reward.py", ROOT / "recipes/verl_reward.py"


def module_at(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def openrlhf_agent(monkeypatch):
    """Its packages' own `__init__` files would import DeepSpeed."""
    if "OPENRLHF_PATH" not in os.environ:
        pytest.skip("needs OPENRLHF_PATH, as .ci/run sets it")
    root = Path(os.environ["OPENRLHF_PATH"])
    for name in ("openrlhf", "openrlhf.utils"):
        package = types.ModuleType(name)
        package.__path__ = [str(root.joinpath(*name.split(".")))]
        monkeypatch.setitem(sys.modules, name, package)
    return module_at(root / "openrlhf/utils/agent.py")


@pytest.mark.parametrize(
    ("template", "by_file"), [(LLAMA, False), (QWEN, False), (QWEN, True)], ids=["llama", "qwen", "reward file"]
)
def test_openrlhfs_own_client_gets_the_reward_of_the_messages(
    openrlhf_agent, served, backbone, classifier, tmp_path, monkeypatch, template, by_file
):
    tokenizer, model = policy_tokenizer(backbone, template), classifier("llama", pad_token_id=2)
    tokenizer.save_pretrained(tmp_path)
    url = served(model, policy_tokenizer=str(tmp_path), api_key="key")
    endpoint = str(OPENRLHF_FILE) if by_file else f"{url}/get_reward".replace("//", "//card:key@")
    monkeypatch.setenv("CARD_HF_URL", url)
    monkeypatch.setenv("CARD_HF_API_KEY", "key")

    async def generate(*_, **__):
        ids = tokenizer("Keep it dark.<|eot|>", add_special_tokens=False).input_ids
        return types.SimpleNamespace(outputs=[types.SimpleNamespace(token_ids=ids, finish_reason="stop")])

    prompt = tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)
    (expected,) = card_hf.load_scorer(model).score([ASK], [reply("Keep it dark.")])
    executor, sampling = (
        openrlhf_agent.SingleTurnAgentExecutor(endpoint),
        types.SimpleNamespace(max_tokens=8, logprobs=None),
    )
    # The second length cuts the start off the prompt.
    for length in (1000, 28):
        output = asyncio.run(
            executor.execute(prompt, None, sampling, length, tokenizer, types.SimpleNamespace(generate=generate))
        )
        assert output["reward"] == [pytest.approx(expected, abs=1e-5)]
        assert 0 < output["scores"][0] < 1
        assert output["extra_logs"]["monitor/alarms"] == [0]


def test_the_openrlhf_file_says_why_it_lost_a_reward(served, monkeypatch, capsys):
    monkeypatch.setenv("CARD_HF_URL", served(lengths, api_key="key"))
    with pytest.raises(RuntimeError, match="401"):
        module_at(OPENRLHF_FILE).reward_func(["a"], [""], [None])
    assert "LOST A REWARD" in capsys.readouterr().err


def test_the_verl_file_is_called_as_verl_calls_it(served, monkeypatch, capsys):
    model, compute_score = CARD_MODEL, module_at(VERL_FILE).compute_score
    monkeypatch.setenv("CARD_HF_URL", served(model, api_key="key"))
    given = {"data_source": "chat", "solution_str": "Rest.", "ground_truth": None}
    with pytest.raises(RuntimeError, match="401"):
        compute_score(**given, extra_info={"prompt": "How?"})
    monkeypatch.setenv("CARD_HF_API_KEY", "key")
    reward = compute_score(**given, extra_info={"prompt": np.array(ASK), "num_turns": None}, reward_router_address="x")
    assert [reward] == pytest.approx(card_hf.load_scorer(model).score([ASK], ["Rest."]), abs=1e-5)
    with pytest.raises(ValueError, match="extra_info"):
        compute_score(**given, extra_info={})
    assert re.findall(r"LOST A REWARD \((\d)", capsys.readouterr().err) == ["1", "2"]


def ask_through(recipe, response, label):
    if hasattr(recipe, "reward_func"):
        return recipe.reward_func([f"Q? {response}"], ["Q? "], [label])["rewards"][0]
    return recipe.compute_score("sums", response, label, {"prompt": "Q? "})


@pytest.mark.parametrize("path", [OPENRLHF_FILE, VERL_FILE], ids=["openrlhf", "verl"])
def test_both_files_hold_the_run_until_the_server_is_back_and_its_model_works(served, monkeypatch, capsys, path):
    recipe, pauses, calls = module_at(path), [], itertools.count()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("CARD_HF_URL", f"http://127.0.0.1:{port}")

    def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == 20:
            served(lambda _, texts: [2 / (next(calls) >= 3)], port=port, monitor=False)

    monkeypatch.setattr(recipe, "time", types.SimpleNamespace(sleep=pause))
    assert ask_through(recipe, "ab", None) == 2
    assert pauses == [0.5, 1, 2, 4, 8, 16, *[30] * 17]
    said = capsys.readouterr().err
    assert (said.count("The run is waiting"), said.count("500 {"), "refused" in said) == (23, 3, True)


def test_the_verl_file_gives_up_after_the_retries_that_it_is_given(served):
    url = served(lambda _, texts: [1 / 0])
    with pytest.raises(RuntimeError, match="500"):
        module_at(VERL_FILE).compute_score("", "a", None, {"prompt": ""}, url=url, retries=0)


@pytest.mark.parametrize("path", [OPENRLHF_FILE, VERL_FILE], ids=["openrlhf", "verl"])
@pytest.mark.parametrize("name", ["labels", "ground_truth", "solution", "answer"])
def test_both_files_pass_the_label_and_treat_none_as_the_server_does(served, monkeypatch, path, name):
    exact = eval(f"lambda completions, {name}, **_: [a and float(a == [int(c)]) for c, a in zip(completions, {name})]")
    monkeypatch.setenv("CARD_HF_URL", served(exact))
    rewards = [ask_through(module_at(path), "4", label) for label in (np.array([4]), [5], None)]
    assert rewards == [1, 0, -1e6]


def test_the_verl_file_passes_the_data_source_and_the_extra_info(served):
    seen = []

    def function(prompts, completions, data_source, extra_info, answer):
        seen.append((prompts, completions, data_source, extra_info, answer))
        return [1]

    info, url = {"question": "Q?", "level": np.int64(3)}, served(function, monitor=False)
    assert module_at(VERL_FILE).compute_score("sums", "4", "four", info, url=url) == 1
    assert seen == [(["Q?"], ["4"], ["sums"], [{"question": "Q?", "level": 3}], ["four"])]


def test_a_function_of_messages_gets_verls_response_as_a_message(served):
    def size(completions: list[list[dict]], **_):
        return [len(completion[0]["content"]) for completion in completions]

    assert module_at(VERL_FILE).compute_score("", "abc", None, {"prompt": ASK}, url=served(size), retries=0) == 3


@pytest.mark.slow
def test_the_verl_file_needs_no_package():
    assert run_python("-I", "-S", VERL_FILE).returncode == 0


def test_a_url_is_a_model_for_score_and_audit_and_its_key_stays_out_of_what_they_write(
    served, classifier, jsonl, tmp_path, capsys
):
    model = classifier("bert")
    url = served(model, api_key="s3cret/@").replace("//", "//:s3cret%2F%40@")
    assert main(["score", "--model", url, "--input", jsonl([{"response": "rest"}])]) == 0
    out, err = capsys.readouterr()
    assert [json.loads(out)["reward"]] == pytest.approx(card_hf.load_scorer(model).score(None, ["rest"]), abs=1e-6)

    report = card_hf.audit([f"{url}/get_reward", model], numbered(10), "markdown", output_dir=tmp_path / "audit")
    (difference,) = report.differences.values()
    assert difference.shifts["markdown"][0].value == pytest.approx(0, abs=0.01)
    assert "s3cret" not in err + str(report) + "".join(path.read_text() for path in (tmp_path / "audit").iterdir())


def test_a_url_is_a_reward_function_for_trl(served):
    model, rows = CARD_MODEL, list(map(tiny.as_chat, tiny.pairs(3)))
    given = {
        "prompts": [row["prompt"] for row in rows],
        "completions": [row["chosen"] for row in rows],
        "trainer_state": None,
    }
    assert card_hf.load_scorer(served(model))(**given) == pytest.approx(card_hf.load_scorer(model)(**given), abs=1e-5)


def test_a_missing_key_and_a_silent_server_are_errors(served):
    with pytest.raises(InputError, match=r"401.*CARD_HF_API_KEY"):
        card_hf.load_scorer(served(lambda _, texts: [0.0] * len(texts), api_key="k")).score(None, ["a"])
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match=r"No answer.*timed out"):
        card_hf.load_scorer(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1, retries=1).score(None, ["a"])
