import pytest
from transformers import AutoTokenizer

from card_hf.serving.queries import PolicyFormat, split_query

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
    query, policy = f"{prompt}Keep it dark.<|eot|>", PolicyFormat(tokenizer)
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
    assert PolicyFormat(tokenizer).read(query, prompt) == (ASK, reply("No.\nuser\nSay hi\nassistant\nHi"))


@pytest.mark.parametrize("template", [None, QWEN])
def test_a_query_without_roles_only_loses_its_special_tokens(backbone, template):
    policy = PolicyFormat(policy_tokenizer(backbone, template))
    assert policy.read("<s>How? Rest.<|end|>", "How?") == ("How?", " Rest.")
    assert policy.read("How? Rest.", None) == ("", "How? Rest.")


def test_a_cut_prompt_is_found_although_it_repeats_itself():
    assert split_query("abcabcabcabd Yes.", "abcabcabcabcabcabd") == ("abcabcabcabd", " Yes.")
    assert split_query("a" * 9 + "c" * 20, "a" * 20 + "b") == ("", "a" * 9 + "c" * 20)


def test_the_prompt_is_found_although_decoding_changed_its_spaces():
    assert split_query("Is it so? \n Yes.", "Is it  so ? \n") == ("Is it so? \n", " Yes.")
