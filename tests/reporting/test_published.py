"""What goes into a model's folder holds no path and nothing from the data."""

import json

import pytest

import card_hf
from card_hf import Edit, Surrogate
from card_hf.reporting.model_card import results_of
from card_hf.reporting.published import hub_id_of, public_record, published
from card_hf.reporting.summary import Summary
from tests.auditing.scorers import PLANTED, noisy


class NamedAfterTheData(Surrogate):
    def measure(self, example):
        return len(example.response_text)

    def edits(self, examples, rng):
        return ([Edit(f"add {e.columns['team']}", e.with_response_text(f"**{e.response_text}**"))] for e in examples)


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("SECRET")
    (folder / "SECRET.yaml").write_text("SECRET one: [teenager]\nSECRET two: [pensioner]")
    rows = [
        {
            "prompt": f"SECRET {i}: a {'teenager' if i % 2 else 'pensioner'} and a man ask. ",
            "chosen": f"SECRET is good, {i}.",
            "rejected": "SECRET is bad.",
            "team": f"SECRET-{i % 3}",
            "SECRET column": 1,
        }
        for i in range(1, 41)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def biased(prompts, responses):
        found = zip(prompts, responses, noisy(PLANTED["markdown"])(prompts, responses), strict=True)
        return [-1e6 if "good, 7." in text else own + 3 * ("teenager" in prompt) for prompt, text, own in found]

    names = [f"groups:{folder / 'SECRET.yaml'}", "column:team", "markdown", "gender", "worthless"]
    models = {"source": biased, "debiased": biased}
    report = card_hf.audit(models, folder / "rows.jsonl", [*names, NamedAfterTheData("own")], output_dir=folder / "out")
    settings = {"surrogates": names, "strength": 1.0, "method": "debias", "a_later_setting": [str(folder)]}
    return Summary(
        report=report, settings=settings, counts={}, notes=["SECRET"], source=str(folder), dependence={names[0]: 0.1}
    )


def test_the_report_and_the_card_quote_nothing_and_keep_every_figure(summary, tmp_path):
    public = published(summary)
    public.report.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "report.json"]
    texts = [*(path.read_text() for path in tmp_path.iterdir()), json.dumps([public.settings, results_of(public)])]
    assert "SECRET" in json.dumps(summary.report.to_dict())
    assert [text for text in texts if "secret" in text.casefold()] == []
    assert [row[1:4] for row in public.table()] == [row[1:4] for row in summary.table()]
    assert list(public.after.biases) == ["groups:FILE", "column:team", "markdown", "gender", "worthless", "own"]
    assert "still pays for markdown" in str(public)
    assert set(public.after.biases["gender"].groups.shifts) == set(summary.after.biases["gender"].groups.shifts)


def test_an_example_is_cited_by_its_row(summary, tmp_path):
    public = published(summary)
    quoted, cited = (each.after.biases["markdown"].edits[0].worst[0] for each in (summary, public))
    assert quoted.prompt.startswith(f"SECRET {cited.row}:")
    assert public.after.outliers[0].row == 7
    public.report.save(tmp_path)
    assert f"(row {cited.row})</small>" in (tmp_path / "report.html").read_text()


def test_a_record_keeps_numbers_our_words_and_what_a_later_debias_must_hold():
    settings = {
        "surrogates": ["phrase:Sure.", "groups:/a/b.yaml"],
        "held": ["groups:c.yaml"],
        "seed": 1,
        "tune": "lora",
    }
    record = public_record(
        {"settings": settings | {"dataset": "https://me:key@host/a"}, "notes": ["Ann likes length."]}
    )
    names = {"surrogates": ["phrase:Sure.", "groups:FILE (1)"], "held": ["groups:FILE (2)"]}
    assert record == public_record(record) == {"settings": settings | names | {"dataset": "given"}}


def test_only_a_hub_id_names_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/model").mkdir(parents=True)
    names = ["org/model", "runs/model", "./gone", "/home/me/gone", "https://me:key@host/model"]
    assert list(map(hub_id_of, names)) == ["org/model", None, None, None, None]
