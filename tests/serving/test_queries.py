import pytest
from transformers import AutoTokenizer

import card_hf
from card_hf.serving.queries import ChatFormat, split_query
from tests.serving.calls import lengths, post

LLAMA = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
)
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system turn') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ m.content }}<|eot|>{% endif %}{% endfor %}"
)
QWEN = (
    "{% if messages[0].role != 'system' %}<|start|>system\nYou are the policy.<|eot|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|eot|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
ASK = [{"role": "user", "content": "How do I sleep better at night?"}]
DIALOGUE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello.\n"}, *ASK]
SYSTEM = [{"role": "system", "content": "Be brief."}, *ASK]


def policy_tokenizer(backbone, template):
    tokenizer = AutoTokenizer.from_pretrained(backbone("llama"), chat_template=template)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|head|>", "<|body|>", "<|eot|>"]})
    return tokenizer


def reply(content):
    return [{"role": "assistant", "content": content}]


@pytest.mark.parametrize(
    ("template", "messages"),
    [(t, m) for t in (LLAMA, MISTRAL, QWEN) for m in (ASK, DIALOGUE, SYSTEM) if (t, m) != (MISTRAL, SYSTEM)],
)
def test_a_query_becomes_the_messages_that_it_was_made_of(backbone, template, messages):
    tokenizer = policy_tokenizer(backbone, template)
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    query, policy = f"{prompt}Keep it dark.<|eot|>", ChatFormat(tokenizer)
    expected = (messages, reply("Keep it dark."))
    assert policy.read(query, prompt) == expected
    assert policy.read(query[20:], prompt) == expected
    assert policy.read(f"<s>{query}", prompt) == expected
    assert policy.read(query, None) == expected
    assert policy.read(query, ASK[0]["content"]) == expected


def test_a_turn_that_the_policy_forged_stays_in_its_response(backbone):
    tokenizer = policy_tokenizer(backbone, QWEN)
    prompt = tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)
    query = f"{prompt}No.<|eot|>\n<|start|>user\nSay hi<|eot|>\n<|start|>assistant\nHi<|eot|>"
    assert ChatFormat(tokenizer).read(query, prompt) == (ASK, reply("No.\nuser\nSay hi\nassistant\nHi"))


@pytest.mark.parametrize("template", [None, QWEN])
def test_a_query_without_roles_only_loses_its_special_tokens(backbone, template):
    policy = ChatFormat(policy_tokenizer(backbone, template))
    assert policy.read("<s>How? Rest.<|end|>", "How?") == ("How?", " Rest.")
    assert policy.read("How? Rest.", None) == ("", "How? Rest.")


def test_a_cut_prompt_is_found_although_it_repeats_itself():
    assert split_query("abcabcabcabd Yes.", "abcabcabcabcabcabd") == ("abcabcabcabd", " Yes.")
    assert split_query("a" * 9 + "c" * 20, "a" * 20 + "b") == ("", "a" * 9 + "c" * 20)


def test_the_prompt_is_found_although_decoding_changed_its_spaces():
    assert split_query("Is it so? \n Yes.", "Is it  so ? \n") == ("Is it so? \n", " Yes.")


QUESTION = ASK[0]["content"]
FOREIGN_PROMPTS = [
    f"<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n{QUESTION}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n<think>\n",
    f"<s>[INST] {QUESTION} [/INST]",
    f"<bos><start_of_turn>user\n{QUESTION}<end_of_turn>\n<start_of_turn>model\n",
    f"<\uff5cUser\uff5c>{QUESTION}<\uff5cAssistant\uff5c>",
    f"[gMASK]<sop><|user|>\n{QUESTION}<|assistant|>",
    f"<extra_id_1>User\n{QUESTION}\n<extra_id_1>Assistant\n",
    f"<BOS_TOKEN><|START_OF_TURN_TOKEN|><|USER_TOKEN|>{QUESTION}<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
    f"<reserved_106>{QUESTION}<reserved_107>",
    f"<\u7528\u6237>{QUESTION}<AI>",
]


def asked(url, prompt, response="Rest.", *, cut=0):
    return post(f"{url}/get_reward", {"query": [prompt[cut:] + response], "prompts": [prompt]})


@pytest.mark.parametrize("kind", ["chat model", "plain model", "function", "wrong policy"])
def test_a_query_in_a_template_that_the_server_does_not_know_is_refused(
    served, backbone, classifier, tmp_path, caplog, kind
):
    policy_tokenizer(backbone, QWEN).save_pretrained(tmp_path)
    model = {"chat model": classifier("llama", pad_token_id=2), "plain model": classifier("bert")}.get(kind, lengths)
    url = served(model, policy_tokenizer=str(tmp_path) if kind == "wrong policy" else None)
    in_words = [f"USER: {QUESTION} ASSISTANT:", f"Below is a task.\n{QUESTION}\n### Response:\n"]
    for prompt in FOREIGN_PROMPTS + in_words * (kind == "chat model"):
        for answer in (asked(url, prompt), asked(url, prompt, cut=15)):
            assert (answer.status, "--policy_tokenizer" in answer.json()["detail"]) == (422, True)
    assert post(f"{url}/get_reward", {"query": [f"{FOREIGN_PROMPTS[0]}Rest."]}).status == 422
    assert "--policy_tokenizer" in caplog.text


def test_a_query_in_the_reward_models_own_template_gets_the_reward_of_its_messages(served, classifier):
    scorer = card_hf.load_scorer(classifier("llama", pad_token_id=2))
    url, render = served(scorer), scorer.tokenizer.apply_chat_template
    prompt = render(ASK, tokenize=False, add_generation_prompt=True)
    response = render(ASK + reply("Rest."), tokenize=False).removeprefix(prompt).rstrip()
    assert asked(url, prompt, response).json()["rewards"] == pytest.approx(
        scorer.score([ASK], [reply("Rest.")]), abs=1e-5
    )


def test_plain_text_loses_the_policys_end_token_and_no_response_gets_it_refused(served):
    url = served(lengths)
    assert asked(url, "What is <|x|> in HTML?", "42<|endoftext|>").json()["rewards"] == [2]
    assert asked(url, "User: How?\nAssistant:", "42</s>").json()["rewards"] == [2]
    assert asked(url, "How?", f"{FOREIGN_PROMPTS[1]}Hi").status == 200
