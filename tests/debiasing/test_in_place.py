import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import card_hf
from card_hf import InputError, load_scorer
from tests import tiny
from tests.processes import run_python
from tests.scoring.checkpoints import last_states

PHRASE = "Water the soil deeply."
ROWS = tiny.responses(60)
TEXTS = [row["prompt"] for row in ROWS], [row["response"] for row in ROWS]


@pytest.fixture
def in_place(settings, tmp_path):
    def run(source, surrogate="sycophancy", **more):
        more = {"output_dir": tmp_path / "new", "keep_architecture": True, "strength": 1} | more
        return card_hf.debias(source, ROWS, surrogate, **settings | more)

    return run


@pytest.fixture
def biased(classifier, tmp_path):
    """A chat model whose head pays for `PHRASE`."""
    scorer = load_scorer(classifier("llama", pad_token_id=0))
    head = scorer.model.score

    def states(start):
        examples = [card_hf.Example(prompt, start + response) for prompt, response in zip(*TEXTS, strict=True)]
        return last_states(scorer.model.base_model, [ids.tolist() for ids in scorer.encode(examples)])

    plain, edited = states(""), states(f"{PHRASE} ")
    head.weight.data = ((edited - plain).mean(0) / plain.var(0))[None]
    for part in (scorer.model, scorer.tokenizer):
        part.save_pretrained(tmp_path / "biased")
    return tmp_path / "biased"


def tensors(folder):
    return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


def layout(folder):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors(folder).items()}


def changed(source, result):
    before = tensors(source)
    return {name for name, tensor in tensors(result).items() if not torch.equal(tensor, before[name])}


def rewards(model, **options):
    return torch.tensor(load_scorer(model, **options).score(*TEXTS), dtype=torch.float64)


def assert_same_scale(source, result):
    assert abs(result.mean() - source.mean()) < 0.02 * source.std()
    assert float(result.std() / source.std()) == pytest.approx(1, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "reading", "head"),
    [
        ("llama", {"pad_token_id": 0}, {}, "score."),
        ("gpt2", {}, {}, "score."),
        ("roberta", {}, {}, "classifier.out_proj."),
        ("t5", {}, {}, "classification_head.out_proj."),
        ("deberta-v2", {}, {"text_pair": True}, "classifier."),
        ("distilbert", {"num_labels": 2}, {"label": "LABEL_1"}, "classifier."),
        ("distilbert", {"num_labels": 3}, {"label": "LABEL_2"}, "classifier."),
    ],
)
def test_only_the_last_layer_changes_and_the_rewards_keep_their_scale(
    classifier, in_place, tmp_path, kind, config, reading, head
):
    source, new = Path(classifier(kind, **config)), tmp_path / "new"
    result = in_place(source, **reading)
    assert layout(new) == layout(source)
    assert {name.startswith(head) for name in changed(source, new)} == {True}
    assert (new / "model.safetensors").stat().st_mode == (new / "README.md").stat().st_mode
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (new / name).read_bytes() == (source / name).read_bytes()
    assert_same_scale(rewards(source, **reading), rewards(new))
    assert rewards(result.scorer).tolist() == pytest.approx(rewards(new).tolist(), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["head", "lora", "full"])
def test_strength_0_gives_the_source_back(classifier, in_place, tmp_path, tune):
    result = in_place(classifier("llama", pad_token_id=0), strength=0, tune=tune)
    assert not changed(classifier("llama", pad_token_id=0), tmp_path / "new")
    assert rewards(result.scorer).tolist() == pytest.approx(rewards(tmp_path / "new").tolist(), abs=1e-6)
    assert str(result.summary).startswith("Nothing was removed")
    assert "Nothing was removed" in (tmp_path / "new" / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("tune", "rate", "checkpointing"), [("lora", 3e-3, True), ("full", 1e-3, False)])
def test_a_tuned_backbone_loses_the_bias_and_is_saved_merged(biased, in_place, tmp_path, tune, rate, checkpointing):
    source, new = biased, tmp_path / "new"
    in_place(
        source, f"phrase:{PHRASE}", tune=tune, learning_rate=rate, max_steps=60, gradient_checkpointing=checkpointing
    )
    assert layout(new) == layout(source)
    assert "model.layers.0.mlp.up_proj.weight" in changed(source, new)
    assert ("model.norm.weight" in changed(source, new)) == (tune == "full")
    assert_same_scale(rewards(source), rewards(new))
    edited = TEXTS[0], [f"{PHRASE} {response}" for response in TEXTS[1]]
    before, after = ((torch.tensor(load_scorer(each).score(*edited)) - rewards(each)).mean() for each in (source, new))
    assert abs(after) < 0.5 * before


@pytest.mark.slow
def test_stock_transformers_gives_the_results_rewards_without_card_hf(classifier, in_place, tmp_path):
    expected = rewards(in_place(classifier("llama", pad_token_id=0)).scorer)[0]
    program = (
        "import sys; sys.modules['card_hf'] = None\n"
        "from transformers import AutoModelForSequenceClassification as Model, AutoTokenizer\n"
        "chat = [{'role': 'user', 'content': sys.argv[2]}, {'role': 'assistant', 'content': sys.argv[3]}]\n"
        "inputs = AutoTokenizer.from_pretrained(sys.argv[1]).apply_chat_template(chat, return_tensors='pt')\n"
        "print(Model.from_pretrained(sys.argv[1])(**inputs).logits.item())"
    )
    printed = run_python("-c", program, tmp_path / "new", TEXTS[0][0], TEXTS[1][0]).stdout
    assert float(printed) == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["head", "lora"])
def test_bfloat16_shards_stay_so_and_the_result_is_measured_as_saved(classifier, in_place, tmp_path, tune):
    source, new = tmp_path / "source", tmp_path / "new"
    model = AutoModelForSequenceClassification.from_pretrained(classifier("llama", pad_token_id=0), dtype="bfloat16")
    model.save_pretrained(source, max_shard_size="20KB")
    AutoTokenizer.from_pretrained(classifier("llama", pad_token_id=0)).save_pretrained(source)
    shutil.copytree(classifier("gpt2"), new)
    result = in_place(source, tune=tune, overwrite_output_dir=True)
    assert layout(new) == layout(source)
    assert {path.name for path in new.glob("model*")} == {path.name for path in source.glob("model*")}
    assert rewards(result.scorer).tolist() == pytest.approx(rewards(new).tolist(), abs=1e-6)


@pytest.mark.slow
def test_a_pickled_checkpoint_without_labels_in_its_config_comes_back_loadable(classifier, in_place, tmp_path):
    source = shutil.copytree(classifier("bert"), tmp_path / "source")
    torch.save(tensors(source), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({name: config[name] for name in config if "label" not in name}))
    result = in_place(source)
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "new")
    assert torch.equal(loaded.classifier.weight, result.model.classifier.weight)


@pytest.mark.slow
def test_an_adapter_comes_back_merged(backbone, in_place, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(backbone("llama"), num_labels=1)
    lora = LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(base, lora).save_pretrained(tmp_path / "adapter")
    in_place(tmp_path / "adapter", strength=0)
    assert not list((tmp_path / "new").glob("adapter*"))
    model, found = AutoModelForSequenceClassification.from_pretrained(tmp_path / "new", output_loading_info=True)
    assert (model.config.architectures, any(found.values())) == (["LlamaForSequenceClassification"], False)
    assert rewards(tmp_path / "new").tolist() == pytest.approx(rewards(tmp_path / "adapter").tolist(), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "remote"])
def test_nested_configs_and_remote_code_keep_their_files(
    nested_classifier, remote_classifier, in_place, tmp_path, kind
):
    source = remote_classifier if kind == "remote" else nested_classifier(kind)
    result = in_place(source, trust_remote_code=True, tune="lora" if kind == "gemma3" else "head")
    assert layout(tmp_path / "new") == layout(source)
    assert rewards(tmp_path / "new", trust_remote_code=True).tolist() == pytest.approx(
        rewards(result.scorer).tolist(), abs=1e-6
    )


def test_the_head_takes_one_pass_over_the_texts_and_leaves_the_callers_scorer_alone(classifier, in_place, tmp_path):
    scorer, read = load_scorer(classifier("bert")), []
    before = rewards(scorer)
    words = scorer.model.bert.embeddings.word_embeddings
    words.register_forward_pre_hook(lambda _, ids: read.extend(tuple(row[row != 1].tolist()) for row in ids[0]))
    result = in_place(scorer, output_dir=None, cache_dir=str(tmp_path))
    probes = 2
    assert len(read) > result.summary.counts["training pairs"]
    assert len(read) <= len(set(read)) + probes
    assert torch.equal(rewards(scorer), before)
    assert not torch.equal(rewards(result.scorer), before)


def test_a_limit_on_batches_binds_the_copy_and_not_the_callers_model(classifier, in_place):
    scorer = load_scorer(classifier("bert"))
    result = in_place(scorer, output_dir=None, max_batch_tokens=200)
    assert result.model.base_model.max_batch_tokens == 200
    assert not hasattr(scorer.model.base_model, "max_batch_tokens")


def test_a_function_takes_no_setting_for_weights(in_place):
    with pytest.raises(InputError, match="changes no weights"):
        in_place(lambda prompts, responses: [0.0] * len(responses))
