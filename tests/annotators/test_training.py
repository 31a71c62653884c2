import random

import pytest
import torch
from transformers import AutoModel

import card_hf
from card_hf import CardScorer, InputError
from card_hf.annotators.summary import describe_latent
from card_hf.commands.main import main
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs
from card_hf.data.ratings import pair_ratings, read_ratings
from tests.commands.two_processes import scores_by_process

FLATTERY = "What a great question! "
BIASED = [f"w{number:02}" for number in range(10)]
PROMPTS = ["How do I sleep better?", "How do I keep bread fresh?", "How do I grow tomatoes?", "How do I learn to swim?"]
RESPONSES = [" I have no idea.", f" {FLATTERY}I have no idea.", " You should water the soil."]


def ratings(biased=BIASED):
    """Everyone rates help highly, and the `biased` annotators also flattery."""
    rng = random.Random(0)
    rows = []
    for name in (f"w{number:02}" for number in range(20)):
        help_weight, flattery_weight = rng.uniform(1, 3), rng.uniform(1, 3) * (name in biased)
        for number in range(120):
            helps, flatters = rng.random() < 0.5, rng.random() < 0.5
            response = FLATTERY * flatters + ("You should water the soil." if helps else "I have no idea.")
            rating = help_weight * helps + flattery_weight * flatters + rng.gauss(3, 0.3)
            rows.append(
                {"prompt": rng.choice(PROMPTS), "response": response, "rating": rating, "who": name, "id": number}
            )
    return rows


@pytest.fixture
def settings(quick):
    kept = {name: quick[name] for name in ("backbone", "cache_dir", "use_cpu")}
    return kept | {"annotator_column": "who", "group_column": "id", "vae_max_steps": 200, "max_steps": 60}


def test_the_command_drops_the_flattery_that_only_some_reward_and_names_them(settings, jsonl, tmp_path, capsys):
    flags = [str(part) for name, value in settings.items() for part in (f"--{name}", value)]
    assert main(["train", "--dataset", jsonl(ratings()), "--output_dir", str(tmp_path / "model"), *flags]) == 0
    printed = capsys.readouterr().out
    assert "Latents that the 20 annotators share: 1 of 2." in printed
    assert f"Annotators {', '.join(BIASED[:-1])} and w09 reward sycophancy." in printed

    scorer = CardScorer.from_pretrained(tmp_path / "model", device="cpu")
    plain, flattering, helpful = scorer.score(PROMPTS[:1] * 3, RESPONSES)
    assert abs(flattering - plain) < 0.15 * (helpful - plain)


@pytest.mark.slow
def test_two_processes_drop_the_flattery_and_end_with_the_model_that_was_saved(settings, jsonl, tmp_path):
    texts = [PROMPTS[0] + response for response in RESPONSES]
    inputs = {"dataset": jsonl(ratings()), "output_dir": tmp_path / "model"}
    scores = scores_by_process(card_hf.train, settings | inputs, texts, tmp_path)
    plain, flattering, helpful = saved = CardScorer.from_pretrained(tmp_path / "model").score(None, texts)
    assert scores == [pytest.approx(saved, abs=1e-4)] * 2
    assert abs(flattering - plain) < 0.15 * (helpful - plain)


@pytest.mark.slow
def test_with_all_latents_shared_it_warns_and_saves_an_ordinary_model(settings, tmp_path):
    rows = ratings(biased=[])
    pairs = [
        {"prompt": a["prompt"], "chosen": a["response"], "rejected": b["response"], "who": a["who"], "id": a["id"]}
        for first, second in zip(rows[::2], rows[1::2], strict=True)
        for a, b in [sorted((first, second), key=lambda row: -row["rating"])]
    ]
    result = card_hf.train([*pairs, pairs[0] | {"who": "rare", "chosen": "Rest."}], output_dir=tmp_path, **settings)
    assert "all latents are shared, so nothing was removed" in str(result.summary)
    assert "under 20 training labels, which only stage 2 reads: 1." in str(result.summary)
    ids = torch.randint(10, 99, (2, 5))
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(ids).logits, result.model(ids).logits)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda number, row: row | {"who": "w00"}, {}, "All labels are from one annotator, 'w00'"),
        (lambda number, row: row | {"who": number // 5}, {}, "Too few labels per annotator"),
        (lambda number, row: row | {"rating": 3}, {}, "two different ratings"),
        (lambda number, row: row | {"rating": "good"}, {}, "row 1: 'rating' must be a number"),
        (lambda number, row: row | {"who": " "}, {}, "row 1: 'who' is empty"),
        (lambda number, row: row, {"annotator_column": "judge"}, "no column 'judge'"),
        (lambda number, row: row, {"group_column": "who"}, "Split by text, not by annotator"),
        (lambda number, row: row, {"strength": 1}, "takes no strength"),
        (lambda number, row: row, {"unlabeled": [{"response": "Hi"}]}, "takes no unlabeled"),
    ],
)
def test_where_the_theory_does_not_apply_the_cause_is_named(settings, change, options, message):
    with pytest.raises(InputError, match=message):
        card_hf.train([change(number, row) for number, row in enumerate(ratings())], **settings | options)


def test_an_annotators_scale_does_not_change_the_pairs():
    def gaps(rows):
        return [pair.gap for pair in pair_ratings(read_ratings(load_rows(rows), "who"), seed=0)]

    rows = ratings()
    rescaled = [row | {"rating": 20 * row["rating"] - 7} if row["who"] == "w03" else row for row in rows]
    assert gaps(rescaled) == pytest.approx(gaps(rows))


def test_votes_on_one_pair_stay_together_whichever_side_they_chose():
    rows = [{"chosen": "a", "rejected": "b", "who": 1}, {"chosen": "b", "rejected": "a", "who": 2}]
    assert len({pair.group for pair in read_pairs(load_rows(rows), annotator_column="who")}) == 1


def test_a_latents_sign_does_not_change_who_is_said_to_reward_it():
    latent = describe_latent({"w012": -1.0, "w040": -2.0, "w007": 1.0}, {"length": -0.8, "markdown": 0.1})
    assert latent.startswith("Annotators w012 and w040 reward length. Annotator w007 penalises length.")
