import json
import re
import shutil

import pytest

from benchmarks import pages
from card_hf.commands.main import main
from card_hf.features import cache as feature_cache
from tests import tiny
from tests.processes import ROOT

PAGES = {page.relative_to(ROOT).as_posix().removeprefix("docs/"): page for page in pages.PAGES}
EXAMPLES = {
    name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for name, page in PAGES.items()
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.trl] * (name == "trainers.md"))
        for name, examples in EXAMPLES.items()
        if examples
    ],
)
def test_python_examples_run_and_print_what_they_say(page, demo, backbone, classifier, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(feature_cache, "HF_HOME", tmp_path)
    folders = dict.fromkeys(("card-demo", "card-rm", "org/name"), demo[1]) | {"org/reward-model": classifier("bert")}
    for name, folder in (folders | {"org/backbone": backbone("bert"), "org/chat-model": backbone("llama")}).items():
        shutil.copytree(folder, name)
    for path in (
        tmp_path / name for name in ("pairs.jsonl", "held-out.jsonl", "examples/pairs.jsonl", "examples/votes.jsonl")
    ):
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(map(json.dumps, tiny.pairs(30))))
    # Pushing is tested against a server of our own, in test_hub.py.
    code = re.sub(r"(?m)^.*push_to_hub\(.*$", "", "\n".join(EXAMPLES[page]))
    exec(code, {"__name__": "__main__"})
    assert set(re.findall(r"^print\(.*  # (.*)", code, re.MULTILINE)) <= set(capsys.readouterr().out.splitlines())


@pytest.mark.slow
def test_the_readmes_first_command_finds_the_biases_and_gives_a_truer_reward(tmp_path, monkeypatch, capsys):
    command, screen = re.findall(r"```(?:bash|text)\n(.*?)```", PAGES["README.md"].read_text("utf-8"), re.DOTALL)[:2]
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(feature_cache, "HF_HOME", tmp_path)
    assert main(command.partition("card-hf")[2].split()) == 0
    printed = capsys.readouterr().out
    # The figures differ a little between processors.
    assert printed.startswith(screen.partition(":")[0])
    assert screen.splitlines()[-1] in printed


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_tables_match_the_results(page):
    text = PAGES[page].read_text("utf-8")
    assert pages.with_tables(text) == text, "Run python -m benchmarks.pages"


def test_every_table_of_the_benchmarks_is_generated_or_holds_no_figure():
    texts = (page.read_text("utf-8") for name, page in PAGES.items() if name.startswith("benchmarks"))
    written = pages.MARKED_TABLE.sub("", "\n".join(texts))
    assert not re.findall(r"\| [+\N{MINUS SIGN}]?\d+\.\d+", written)
    assert {name for page in PAGES.values() for _, name in pages.MARKED_TABLE.findall(page.read_text("utf-8"))} == set(
        pages.TABLES
    )
