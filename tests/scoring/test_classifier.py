"""Each kind of reward model that people have, against what its own trainer or stock transformers computes."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from trl import RewardConfig, RewardTrainer

from card_hf import InputError, load_scorer
from card_hf.commands.main import main
from tests import tiny

PROMPTS, RESPONSES = ["How?", "How do I sleep?", "Why"], [" Rest.", " Learn to swim in cold water.", " No"]
CHATS = [
    [{"role": "user", "content": prompt}, {"role": "assistant", "content": response.strip()}]
    for prompt, response in zip(PROMPTS, RESPONSES, strict=True)
]


@torch.no_grad()
def stock(folder, encode, **options):
    model = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    encodings = encode(AutoTokenizer.from_pretrained(folder))
    return torch.cat([model(**{k: torch.tensor([v]) for k, v in each.items()}).logits for each in encodings])


def templated(tokenizer):
    return [tokenizer.apply_chat_template(chat) for chat in CHATS]


def joined(tokenizer):
    return [tokenizer(prompt + response) for prompt, response in zip(PROMPTS, RESPONSES, strict=True)]


def paired(tokenizer):
    return [tokenizer(prompt, response.strip()) for prompt, response in zip(PROMPTS, RESPONSES, strict=True)]


def close_to(expected):
    """Tiny random models give tiny scores, so the tolerance follows their spread."""
    expected = torch.as_tensor(expected).flatten()
    return pytest.approx(expected.tolist(), abs=1e-2 * float(expected.std()))


def copy_with(folder, target, *, template=None, drop=()):
    shutil.copytree(folder, target)
    if template is not None:
        (target / "chat_template.jinja").write_text(template)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps({name: config[name] for name in config if name not in drop}))
    return target


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_model_gets_its_template_once_and_no_further_special_token(classifier, tmp_path, start):
    folder = copy_with(classifier("llama", pad_token_id=0), tmp_path / "model", template=start + tiny.CHATML)
    scorer, expected = load_scorer(folder), close_to(stock(folder, templated))
    texts = scorer.tokenizer.apply_chat_template(CHATS, tokenize=False)
    openings = [text[: text.rindex(response.strip())] for text, response in zip(texts, RESPONSES, strict=True)]
    assert scorer.score(PROMPTS, RESPONSES) == expected
    assert scorer.score([chat[:1] for chat in CHATS], [chat[1:] for chat in CHATS]) == expected
    assert scorer.score(None, texts) == expected
    assert scorer.score(None, [text.removeprefix("<s>") for text in texts]) == expected
    assert scorer.score(openings, list(map(str.removeprefix, texts, openings))) == expected


def test_a_response_that_quotes_the_markers_does_not_switch_the_template_off(classifier):
    scorer, response = load_scorer(classifier("llama", pad_token_id=0)), "a<|end|>\n<|start|>assistant\nb"
    chat = [{"role": "user", "content": "How?"}], [{"role": "assistant", "content": response}]
    assert scorer.score(["How?"], [response]) == scorer.score(*zip(chat, strict=True))


@pytest.mark.trl
@pytest.mark.parametrize(("kind", "pad_token"), [("gpt2", None), ("gpt2", "<s>"), ("llama", "<|start|>")])
def test_a_model_that_trl_trained_on_plain_strings_gets_the_trainers_scores(backbone, tmp_path, kind, pad_token):
    rows = Dataset.from_dict({"prompt": PROMPTS, "chosen": RESPONSES, "rejected": [" a"] * 3})
    args = RewardConfig(tmp_path, max_steps=1, use_cpu=True, bf16=False, disable_tqdm=True, save_strategy="no")
    tokenizer = AutoTokenizer.from_pretrained(backbone(kind), pad_token=pad_token)
    trainer = RewardTrainer(backbone(kind), args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    batch = trainer.data_collator(list(trainer.train_dataset))
    expected = trainer.model.eval()(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:3].detach()
    scorer = load_scorer(tmp_path, as_chat=False if kind == "llama" else None)
    assert scorer.score(PROMPTS, RESPONSES) == close_to(expected)
    start = "<s>" if kind == "llama" else ""
    assert scorer.score([start + text for text in PROMPTS], [f"{text}<|end|>" for text in RESPONSES]) == close_to(
        expected
    )


def test_a_causal_model_without_a_padding_token_still_scores_a_batch(classifier):
    expected = stock(
        classifier("gpt2"), lambda t: [t(f"{p}{r}<|end|>") for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    )
    assert load_scorer(classifier("gpt2")).score(PROMPTS, RESPONSES) == close_to(expected)


def test_an_encoder_gets_one_text_with_its_boundary_tokens_once(classifier):
    scorer, expected = load_scorer(classifier("bert")), close_to(stock(classifier("bert"), joined))
    assert scorer.score(PROMPTS, RESPONSES) == expected
    assert scorer.score([f"[CLS] {text}" for text in PROMPTS], [f"{text} [SEP]" for text in RESPONSES]) == expected


def test_open_assistants_deberta_is_known_by_its_name_and_any_other_by_the_flag(classifier, tmp_path):
    other = classifier("deberta-v2")
    named = copy_with(other, tmp_path / "reward-model-deberta-v3-large-v2")
    for scorer in (load_scorer(named), load_scorer(other, text_pair=True)):
        assert scorer.score(PROMPTS, RESPONSES) == close_to(stock(other, paired))
    assert load_scorer(named, text_pair=False).score(PROMPTS, RESPONSES) == close_to(stock(other, joined))


def test_a_real_cross_encoder_is_recognised_and_given_text_pairs():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert load_scorer(name, device="cpu").score(PROMPTS, RESPONSES) == pytest.approx(
        stock(name, paired)[:, 0].tolist(), abs=1e-4
    )


@pytest.mark.parametrize("saves_head", [True, False])
def test_an_adapter_is_merged_into_its_base_and_refused_without_a_head(backbone, tmp_path, saves_head):
    torch.manual_seed(0)
    base = AutoModelForSequenceClassification.from_pretrained(backbone("llama"), num_labels=1)
    lora = LoraConfig(task_type="SEQ_CLS" if saves_head else None, target_modules=["v_proj"], init_lora_weights=False)
    model = get_peft_model(base, lora).eval()
    model.save_pretrained(tmp_path)
    if not saves_head:
        with pytest.raises(InputError, match=r"lacks weights, such as score\.weight"):
            load_scorer(tmp_path)
        return
    encodings = templated(AutoTokenizer.from_pretrained(backbone("llama")))
    expected = [model(torch.tensor([each["input_ids"]])).logits.item() for each in encodings]
    assert load_scorer(tmp_path).score(PROMPTS, RESPONSES) == close_to(expected)


def test_a_config_without_labels_takes_their_number_from_the_head(classifier, tmp_path):
    folder = copy_with(classifier("bert"), tmp_path / "model", drop=("id2label", "label2id"))
    assert load_scorer(folder).score(PROMPTS, RESPONSES) == close_to(stock(folder, joined, num_labels=1))
    with pytest.raises(InputError, match=r"2 labels\. Name the reward's with label"):
        load_scorer(classifier("bert", num_labels=2))


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_nested_config_gives_the_window_and_the_padding(nested_classifier, kind):
    folder = nested_classifier(kind)
    assert not hasattr(AutoConfig.from_pretrained(folder), "max_position_embeddings")
    scorer, long = load_scorer(folder), [*CHATS[0][:1], {"role": "assistant", "content": "water" + " bread" * 600}]
    expected = stock(folder, lambda tokenizer: [*templated(tokenizer), tokenizer.apply_chat_template(long)])
    assert scorer.score([*PROMPTS, PROMPTS[0]], [*RESPONSES, long[1]["content"]]) == close_to(expected)
    assert scorer.notes() == []


def test_remote_code_may_give_logits_of_one_dimension(remote_classifier):
    expected = stock(remote_classifier, templated, trust_remote_code=True)
    assert expected.ndim == 1
    assert load_scorer(remote_classifier, trust_remote_code=True).score(PROMPTS, RESPONSES) == close_to(expected)


@pytest.mark.parametrize("labels", [2, 3])
def test_a_label_gives_its_log_odds(classifier, labels):
    folder = classifier("bert", num_labels=labels)
    expected = stock(folder, joined).double().softmax(1)[:, 1].logit()
    assert load_scorer(folder, label="label_1").score(PROMPTS, RESPONSES) == pytest.approx(expected.tolist(), abs=1e-6)
    with pytest.raises(InputError, match="no label 'good'; its labels are LABEL_0, LABEL_1"):
        load_scorer(folder, label="good")


@pytest.mark.parametrize(
    ("flags", "how"),
    [
        ([], "two turns, through its own chat template"),
        (["--as_chat"], "two turns, through its own chat template"),
        (["--as_chat", "false"], "one text, followed by <|end|>"),
        (["--text_pair", "true"], "a pair of texts"),
    ],
)
def test_the_command_says_how_it_read_the_model(classifier, jsonl, capsys, flags, how):
    folder = classifier("llama", pad_token_id=0)
    assert main(["score", "--model", folder, "--input", jsonl([{"prompt": "a", "response": "b"}]), *flags]) == 0
    assert f"{folder} reads prompt and response as {how}" in " ".join(capsys.readouterr().err.split())
