"""A model that is debiased in place comes back whole, and its own trainer reads the debiased scores from it."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import card_hf
from card_hf import InputError, load_scorer
from card_hf.checkpoints import source_files
from tests import tiny
from tests.debiasing.test_in_place import changed, layout
from tests.scoring import checkpoints as built
from tests.scoring.checkpoints import exactly
from tests.scoring.test_classifier import PROMPTS, RESPONSES

ROWS = tiny.responses(6)


@pytest.fixture
def debiased(settings, tmp_path):
    """Saves to `new`, and gives the debiased model's scores."""

    def run(source, **more):
        more = {"output_dir": tmp_path / "new", "keep_architecture": True, "strength": 1} | more
        return card_hf.debias(source, ROWS, "sycophancy", **settings | more).scorer.score(PROMPTS, RESPONSES)

    return run


def names(folder):
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return found - {"README.md", "report.json", "report.html", "reward_format.json", "debias_record.json"}


def openrlhf_scores(folder):
    return built.openrlhf_scores(folder, [text.rstrip() for text in built.chat_texts(folder)], "value_head")


@pytest.mark.parametrize(
    ("build", "options", "score", "head"),
    [
        (built.openrlhf, {"prefix": "value_head"}, openrlhf_scores, "value_head."),
        (built.llama_factory, {}, built.llama_factory_scores, "v_head.summary."),
        (built.llama_factory, {"lora": True}, built.llama_factory_scores, "v_head.summary."),
        (built.token_classifier, {}, built.token_classifier_scores, "score."),
        (built.own_code, {}, built.own_code_scores, "v_head."),
    ],
)
def test_each_family_comes_back_in_its_own_layout(backbone, debiased, tmp_path, build, options, score, head):
    source, new = build(backbone("llama"), tmp_path / "source", **options), tmp_path / "new"
    assert debiased(source, trust_remote_code=True) == exactly(score(new))
    assert (names(new), layout(new)) == (names(source), layout(source))
    assert {name.startswith(head) for name in changed(source, new)} == {True}
    for name in names(source) - {path.name for path in source.glob("*.safetensors")}:
        assert (new / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_tuned_model_of_llama_factory_is_a_language_model_with_a_value_head(backbone, debiased, tmp_path, lora):
    source, new = built.llama_factory(backbone("llama"), tmp_path / "source", lora=lora), tmp_path / "new"
    assert debiased(source, tune="lora", learning_rate=0.01) == exactly(built.llama_factory_scores(new))
    assert '"LlamaForCausalLM"' in (new / "config.json").read_text()
    assert not list(new.glob("adapter*"))


@pytest.mark.slow
@pytest.mark.parametrize("given_as", ["folder", "adapter", "scorer"])
def test_a_cross_encoder_keeps_its_activation(classifier, debiased, tmp_path, given_as):
    lora = {"task_type": "SEQ_CLS"} if given_as == "adapter" else None
    source = built.cross_encoder(classifier("bert", initializer_range=0.5), tmp_path / "source", lora)
    found = debiased(load_scorer(source) if given_as == "scorer" else source)
    assert found == exactly(built.cross_encoder_scores(tmp_path / "new"))


def add_files(folder, names, content="{}"):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)


PRIVATE = {"README.md", "optimizer.pt", "trainer_state.json", "checkpoint-9/config.json", "onnx/a.onnx", ".env"}
PRIVATE |= {"train.jsonl", "keys.txt", "license_key.txt", "train.py", "logs/run.log", "my_processor_config.json"}


def test_only_what_loading_needs_comes_along_and_the_rest_is_counted(remote_classifier, settings, tmp_path):
    source, new = shutil.copytree(remote_classifier, tmp_path / "source"), tmp_path / "new"
    (source / "flat.py").write_text("from .layers import SIZE\n" + (source / "flat.py").read_text())
    add_files(source, ["layers.py"], "from .sizes import SIZE")
    add_files(source, ["sizes.py"], "SIZE = 1")
    add_files(source, ["preprocessor_config.json", "additional_chat_templates/tools.jinja", "LICENSE"])
    (source / "additional_chat_templates/tools.jinja").write_text(tiny.CHATML)
    needed = names(source)
    add_files(source, PRIVATE)
    more = {"keep_architecture": True, "trust_remote_code": True, "strength": 1}
    result = card_hf.debias(source, ROWS, "sycophancy", output_dir=new, **settings | more)
    assert names(new) == needed
    assert (new / "README.md").read_text() != "{}"
    assert f"Left behind: {len(PRIVATE)} files of the source" in " ".join(str(result.summary).split())


def test_a_merged_adapter_takes_only_what_loading_needs_from_its_base(classifier, debiased, tmp_path):
    base, adapter = shutil.copytree(classifier("llama", pad_token_id=0), tmp_path / "base"), tmp_path / "adapter"
    model = AutoModelForSequenceClassification.from_pretrained(base)
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **built.LORA)).save_pretrained(adapter)
    add_files(base, ["LICENSE"])
    needed = names(base)
    add_files(base, PRIVATE)
    add_files(adapter, PRIVATE)
    debiased(adapter)
    assert names(tmp_path / "new") == needed


@pytest.mark.parametrize("kind", ["gemma3", "llama"])
def test_a_tuned_model_keeps_its_shards_even_if_its_tensors_are_renamed_on_loading(
    classifier, nested_classifier, debiased, tmp_path, kind
):
    whole = nested_classifier(kind) if kind == "gemma3" else classifier(kind, pad_token_id=0)
    model = AutoModelForSequenceClassification.from_pretrained(whole)
    source, new = built.save(model, whole, tmp_path / "source", max_shard_size="20KB"), tmp_path / "new"
    debiased(source, tune="full", max_steps=1)
    assert (names(new), layout(new)) == (names(source), layout(source))


def test_a_model_can_replace_its_own_source(classifier, debiased, tmp_path):
    source = shutil.copytree(classifier("bert"), tmp_path / "new")
    assert debiased(source, overwrite_output_dir=True) == exactly(load_scorer(source).score(PROMPTS, RESPONSES))


def test_nothing_stays_of_a_model_that_is_replaced_and_all_else_does(classifier, debiased, tmp_path):
    source, new = classifier("bert"), tmp_path / "new"
    old = AutoModelForSequenceClassification.from_pretrained(classifier("llama", pad_token_id=0))
    built.save(old, classifier("llama", pad_token_id=0), new, max_shard_size="20KB")
    assert len(list(new.glob("model-*"))) > 1
    for name in ("value_head.safetensors", "config_sentence_transformers.json", "notes.txt"):
        (new / name).write_text("{}")
    debiased(source, overwrite_output_dir=True)
    assert names(new) == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "notes.txt"}


@pytest.mark.parametrize(("labels", "problem"), [(3, "regression"), (3, None)])
def test_a_heads_other_outputs_stay_as_they_were(classifier, debiased, tmp_path, labels, problem):
    source, new = classifier("bert", num_labels=labels, problem_type=problem, initializer_range=0.5), tmp_path / "new"
    debiased(source, label="LABEL_1")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (source, new))
    for name in ("classifier.weight", "classifier.bias"):
        assert [torch.equal(*rows) for rows in zip(before[name], after[name], strict=True)] == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"tune": "lora"}, {"keep_architecture": False}], ids=str)
def test_qlora_is_saved(classifier, debiased, tmp_path, more, monkeypatch):
    base = built.quantized(classifier("llama", pad_token_id=0), tmp_path / "base", monkeypatch)
    source, new = built.qlora(base, tmp_path / "adapter"), tmp_path / "new"
    found = debiased(source, **more)
    assert load_scorer(new).score(PROMPTS, RESPONSES) == pytest.approx(found, abs=1e-4)
    if not more:
        assert names(new) == names(source)
        model = AutoPeftModelForSequenceClassification.from_pretrained(new, device_map="cpu")
        assert found == exactly(built.classifier_scores(model, base))


@pytest.mark.slow
def test_a_quantised_model_whose_head_alone_changes_stays_quantised(classifier, debiased, tmp_path, monkeypatch):
    base, new = built.quantized(classifier("llama", pad_token_id=0), tmp_path / "base", monkeypatch), tmp_path / "new"
    assert debiased(base) == exactly(
        built.classifier_scores(AutoModelForSequenceClassification.from_pretrained(new), new)
    )
    assert (layout(new), changed(base, new)) == (layout(base), {"score.weight"})
    with pytest.raises(InputError, match="Pass its id or folder"):
        debiased(load_scorer(base), output_dir=None)


def test_a_model_that_reloads_with_other_scores_is_not_published(classifier, debiased, tmp_path, monkeypatch):
    new = shutil.copytree(classifier("gpt2"), tmp_path / "new")
    before = names(new), layout(new)
    monkeypatch.setattr(source_files, "_copy_with", lambda changes, source, target: shutil.copyfile(source, target))
    with pytest.raises(RuntimeError, match="The saved model scores"):
        debiased(classifier("llama", pad_token_id=0), overwrite_output_dir=True)
    assert (names(new), layout(new)) == before


@pytest.mark.slow
@pytest.mark.parametrize("as_chat", [True, False])
def test_a_model_of_openrlhf_becomes_a_card_model_with_its_ranking(backbone, debiased, tmp_path, as_chat):
    source = built.openrlhf(backbone("llama"), tmp_path / "source")
    found = debiased(source, keep_architecture=False, strength=0, as_chat=as_chat)
    expected = load_scorer(source, as_chat=as_chat).score(PROMPTS, RESPONSES)
    assert torch.corrcoef(torch.tensor([found, expected]))[0, 1] > 0.9999
