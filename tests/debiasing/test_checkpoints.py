"""A model that is debiased in place comes back whole, and its own trainer reads the debiased scores from it."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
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
        return card_hf.debias(source, ROWS, "length", **settings | more).scorer.score(PROMPTS, RESPONSES)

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


@pytest.mark.slow
def test_all_files_come_along_but_weights_a_card_and_training_state(classifier, debiased, tmp_path):
    source = shutil.copytree(classifier("llama", pad_token_id=0), tmp_path / "source")
    kept = names(source) | {"preprocessor_config.json", "additional_chat_templates/tools.jinja", "LICENSE", "a/b.txt"}
    dropped = {"README.md", "optimizer.pt", "trainer_state.json", "checkpoint-9/notes.txt", "onnx/a.onnx", ".git/HEAD"}
    for name in (kept | dropped) - names(source):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    shutil.copytree(classifier("bert"), source / "earlier")
    debiased(source)
    assert names(tmp_path / "new") == kept
    assert (tmp_path / "new" / "README.md").read_text() != "{}"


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
