"""Each family of checkpoints gets the scores that its trainer gives it, or a refusal with the true cause."""

import shutil

import pytest
import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from card_hf import Example, InputError, load_scorer
from card_hf.scoring.batching import pad
from tests import tiny
from tests.scoring import checkpoints as built
from tests.scoring.checkpoints import edit_json, edit_tensors, exactly
from tests.scoring.test_classifier import PROMPTS, RESPONSES


def scores(folder, **options):
    return load_scorer(folder, device="cpu", **options).score(PROMPTS, RESPONSES)


@pytest.mark.parametrize("prefix", ["score", "value_head"])
def test_openrlhf_reads_the_end_token_although_it_also_pads(backbone, tmp_path, prefix):
    folder = built.openrlhf(backbone("llama"), tmp_path, prefix)
    chats = [text.removesuffix("\n") for text in built.chat_texts(folder)]
    assert scores(folder) == exactly(built.openrlhf_scores(folder, chats, prefix))
    plain = [f"{prompt}{response} <|end|>" for prompt, response in zip(PROMPTS, RESPONSES, strict=True)]
    assert scores(folder, as_chat=False) == exactly(built.openrlhf_scores(folder, plain, prefix))


@pytest.mark.parametrize("normalizes", [False, True])
def test_openrlhfs_mean_and_std_count_only_where_its_config_says_so(backbone, tmp_path, normalizes):
    raw = torch.tensor(scores(built.openrlhf(backbone("llama"), tmp_path / "raw")))
    folder = built.openrlhf(backbone("llama"), tmp_path / "model", normalize_reward=normalizes, mean=0.5, std=2.0)
    assert scores(folder) == exactly((raw - 0.5) / 2 if normalizes else raw)


@pytest.mark.parametrize("lora", [False, True])
def test_llama_factorys_value_head_is_read_with_its_bias(backbone, tmp_path, lora):
    folder = built.llama_factory(backbone("llama"), tmp_path, lora=lora)
    assert scores(folder) == exactly(built.llama_factory_scores(folder))


def test_a_value_head_is_read_on_a_model_for_which_transformers_has_no_classifier(backbone, tmp_path):
    config = AutoConfig.for_model("cohere", vocab_size=800, bos_token_id=2, eos_token_id=0, **tiny.SIZES)
    base = built.save(AutoModelForCausalLM.from_config(config), backbone("llama"), tmp_path / "base")
    folder = built.llama_factory(base, tmp_path / "model")
    assert scores(folder) == exactly(built.llama_factory_scores(folder))


def test_a_token_classifier_is_read_at_its_last_token_with_its_bias(backbone, tmp_path):
    folder = built.token_classifier(backbone("llama"), tmp_path)
    assert scores(folder) == exactly(built.token_classifier_scores(folder))


@pytest.mark.parametrize(("name", "is_refused"), [("score.bias", True), ("gate.weight", True), ("lm_head.bias", False)])
def test_a_weight_that_would_go_unused_is_refused_unless_it_predicts_tokens(classifier, tmp_path, name, is_refused):
    folder = shutil.copytree(classifier("llama", pad_token_id=0), tmp_path / "model")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {name: torch.ones(1)})
    if is_refused:
        with pytest.raises(InputError, match=f"holds {name}, which has no place in a LlamaForSequenceClassification"):
            load_scorer(folder)
    else:
        assert scores(folder) == exactly(scores(classifier("llama", pad_token_id=0)))


def test_an_adapter_whose_weights_have_no_place_is_refused(classifier, tmp_path):
    bare = AutoModel.from_pretrained(classifier("llama", pad_token_id=0))
    get_peft_model(bare, LoraConfig(**built.LORA)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"its adapter holds layers\.0\.self_attn\.v_proj\.lora_A"):
        load_scorer(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "options"),
    [
        (None, {}),
        (None, {"prompts": {"advice": "Sleep: "}, "default_prompt_name": "advice", "max_length": 10}),
        ({"task_type": "SEQ_CLS"}, {}),
        ({"task_type": "SEQ_CLS", "modules_to_save": ["classifier"]}, {}),
    ],
)
def test_a_cross_encoder_gets_the_logits_of_predict(classifier, tmp_path, lora, options):
    folder = built.cross_encoder(classifier("bert", initializer_range=0.5), tmp_path, lora, **options)
    assert scores(folder) == pytest.approx(built.cross_encoder_scores(folder).tolist(), abs=1e-6)


@pytest.mark.slow
def test_a_cross_encoder_with_a_chat_template_gets_a_query_and_a_document(classifier, tmp_path):
    options = {"prompts": {"advice": "Judge it."}, "default_prompt_name": "advice"}
    source = shutil.copytree(classifier("llama", pad_token_id=2), tmp_path / "source")
    edit_json(source / "tokenizer_config.json", pad_token="<s>")
    folder = built.cross_encoder(str(source), tmp_path / "model", **options)
    assert scores(folder) == exactly(built.cross_encoder_scores(folder))


def test_a_cross_encoder_that_scores_by_another_module_is_refused(backbone, tmp_path):
    folder = shutil.copytree(backbone("llama"), tmp_path / "model")
    (folder / "config_sentence_transformers.json").write_text('{"model_type": "CrossEncoder"}')
    (folder / "modules.json").write_text('[{"type": "modules.Transformer"}, {"type": "modules.LogitScore"}]')
    with pytest.raises(InputError, match=r"LogitScore module.*a function or a URL"):
        load_scorer(folder)


@pytest.mark.slow
def test_qlora_stays_beside_its_quantised_base(classifier, tmp_path, monkeypatch):
    base = built.quantized(classifier("llama", pad_token_id=0), tmp_path / "base", monkeypatch)
    folder = built.qlora(base, tmp_path / "adapter")
    model = AutoPeftModelForSequenceClassification.from_pretrained(folder, device_map="cpu")
    expected = built.classifier_scores(model, base)
    assert scores(folder) == exactly(expected) != scores(base)
    assert scores(folder, dequantize=True) == exactly(expected)


def test_own_code_that_is_mapped_to_auto_model_alone_is_read_with_its_buffers(backbone, tmp_path):
    folder = built.own_code(backbone("llama"), tmp_path)
    assert scores(folder, trust_remote_code=True) == exactly(built.own_code_scores(folder))
    with pytest.raises(InputError, match="runs only with trust_remote_code"):
        load_scorer(folder)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("import torch", "from transformers import AdamW", "ImportError.*AdamW"),
        ("self.post_init()", "pass", "AttributeError.*all_tied_weights_keys"),
        ("self.gains *", "self.config.rope_theta *", "AttributeError.*rope_theta"),
        ("SequenceClassifierOutput(logits=", "dict(reward=", "gives no logits"),
    ],
)
def test_own_code_that_cannot_be_read_is_refused_with_its_cause_and_the_way_round(backbone, tmp_path, old, new, cause):
    folder = built.own_code(backbone("llama"), tmp_path, built.OWN_CODE.replace(old, new))
    with pytest.raises(InputError, match=f"{cause}.*a function or a URL") as caught:
        load_scorer(folder, trust_remote_code=True)
    assert "damaged" not in str(caught.value)


def test_a_model_without_a_padding_id_reads_its_texts_in_one_batch(classifier):
    scorer, batches = load_scorer(classifier("gpt2")), []
    singly = [scorer.score([prompt], [response])[0] for prompt, response in zip(PROMPTS, RESPONSES, strict=True)]
    scorer.model.score.register_forward_hook(lambda _, __, outputs: batches.append(len(outputs)))
    assert scorer.score(PROMPTS, RESPONSES) == exactly(singly)
    assert (batches, scorer.model.config.pad_token_id) == ([3], None)


def test_a_model_whose_scores_depend_on_its_batch_is_read_singly(backbone, tmp_path):
    code = built.OWN_CODE.replace("attention_mask.sum(1) - 1", "-1")
    folder = built.own_code(backbone("llama"), tmp_path, code)
    scorer = load_scorer(folder, trust_remote_code=True)
    assert scorer.score(PROMPTS, RESPONSES) == exactly(built.own_code_scores(folder))
    assert "one text at a time" in scorer.describe()


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("doge", {"keep_window_size": 90}),
        ("phi3", {"original_max_position_embeddings": 90, "rope_parameters": LONGROPE, "eos_token_id": 0}),
    ],
)
def test_a_long_text_does_not_move_the_scores_of_its_batch(backbone, tmp_path, kind, settings):
    torch.manual_seed(0)
    settings = settings | tiny.SIZES | {"vocab_size": 800, "num_labels": 1, "pad_token_id": 2, "initializer_range": 0.2}
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(kind, **settings))
    scorer = load_scorer(built.save(model, backbone("llama"), tmp_path))
    prompts, responses = ["How?"] * 6, ["water" + " bread" * count + "." for count in (35, 41, 47, 53, 59, 65)]
    token_ids = scorer.encode(map(Example, prompts, responses))
    assert len(token_ids[0]) < 90 < len(token_ids[-2])
    with torch.no_grad():
        expected = [scorer.model(ids[None].long()).logits for ids in token_ids]
        assert scorer.rewards(*pad(token_ids)).tolist() == exactly(expected)
    assert scorer.score(prompts, responses) == exactly(expected)
    assert "one text at a time beyond 90 tokens" in scorer.describe()


def test_a_token_added_to_an_adapters_tokenizer_keeps_its_embedding(backbone, tmp_path):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(backbone("llama"))
    tokenizer.add_tokens(["Rest."])
    base = AutoModelForSequenceClassification.from_pretrained(backbone("llama"), num_labels=1)
    base.resize_token_embeddings(len(tokenizer))
    torch.nn.init.normal_(base.model.embed_tokens.weight[-1])
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", **built.LORA)).eval()
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    assert scores(tmp_path) == exactly(built.classifier_scores(model, tmp_path))


@pytest.mark.trl
@pytest.mark.parametrize("rows", [None, 1024])
@pytest.mark.parametrize("new_tokens", [[], ["<|turn|>"]])
def test_an_adapter_for_which_trl_resized_the_vocabulary_scores_as_trls_model(backbone, tmp_path, rows, new_tokens):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(backbone("llama"))
    model.resize_token_embeddings(rows)
    base = built.save(model, backbone("llama"), tmp_path / "base")
    template = AutoTokenizer.from_pretrained(base)
    template.add_tokens(new_tokens, special_tokens=True)
    template.chat_template = "".join(new_tokens) + template.chat_template
    template.save_pretrained(tmp_path / "template")
    settings = {"max_steps": 2, "learning_rate": 0.05, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    args = trl.RewardConfig(tmp_path / "adapter", chat_template_path=str(tmp_path / "template"), **settings)
    pairs = Dataset.from_list([tiny.as_chat(row) for row in tiny.pairs(8)])
    trainer = trl.RewardTrainer(str(base), args, train_dataset=pairs, peft_config=LoraConfig(task_type="SEQ_CLS"))
    trainer.train()
    trainer.save_model()
    assert scores(args.output_dir) == exactly(built.classifier_scores(trainer.model.eval(), args.output_dir))
