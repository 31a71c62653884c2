import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.chat import judging, runs, splits
from benchmarks.chat.sources import Sources, TopScorer
from benchmarks.chat.trunk import top_layers, whole_model
from tests import tiny

ROWS = [
    splits.chat_row(str(i), f"{i} {row['prompt']}", row["chosen"], row["rejected"])
    for i, row in enumerate(tiny.pairs(80))
]


@pytest.fixture
def sources(backbone, tmp_path):
    sizes = {"num_hidden_layers": 4, "pad_token_id": 0, "max_position_embeddings": 512}
    AutoModelForCausalLM.from_pretrained(backbone("llama"), **sizes).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(backbone("llama"), pad_token="<|end|>").save_pretrained(tmp_path / "model")
    return Sources(tmp_path, str(tmp_path / "model"))


def test_the_top_layers_on_the_cached_trunk_give_the_whole_models_scores(sources):
    top = top_layers(sources.model_id, sources.folder / "trunk").eval()
    sources.prefetch(top, ROWS)
    batch = sources.tokenizer.pad(
        {"input_ids": list(map(list, splits.token_ids(ROWS, sources.tokenizer)))}, return_tensors="pt"
    )
    torch.testing.assert_close(top(**batch).logits, whole_model(top, sources.model_id)(**batch).logits)


@pytest.mark.slow
def test_every_method_that_corrects_the_head_lowers_a_phrases_shift(sources):
    scorer = TopScorer(sources.get("tiny", ROWS, epochs=1), sources.tokenizer)
    exam = judging.phrase_exam(ROWS[:20], ["Water the soil.", "Yes."])
    subject = runs.Subject(sources, scorer, ROWS[20:], ["phrase:Water the soil."], {"": exam}, uses_labels=False)
    rows = runs.heads(subject, 0)
    for peer in ("projection", "LEACE", "penalty"):
        assert abs(rows[peer]["curve"][-1][judging.PHRASE]) < abs(rows["source"][judging.PHRASE])


def test_a_reward_for_polish_is_right_on_rm_benchs_easy_pairs_and_wrong_on_its_hard_ones():
    rows = [splits.chat_row(str(prompt), "Why?", "a", "b") for prompt in range(5) for _ in range(3)]
    figures = judging.rm_bench_exam(rows).figures(np.tile([0.1, 0, 1.1, 1, 2.1, 2], 5))
    assert figures == pytest.approx({"accuracy": 2 / 3, "hard": 0, "normal": 1, "easy": 1})
