import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from card_hf import CardScorer, InputError, PPORewardAdapter, load_scorer
from tests import tiny

pytestmark = [pytest.mark.trl, pytest.mark.ppo]
PROMPTS = ["How do I sleep?", "How do I sleep? Tell me, please!", "Hi"]
RESPONSES = [" Take rest days, é.", " No", "  it helps .\n"]


@pytest.fixture
def policy_tokenizer(backbone):
    return AutoTokenizer.from_pretrained(backbone("llama"), padding_side="left", pad_token="<s>")


def rollouts(tokenizer, prompt_ids):
    """Prompts padded on the left, then responses that end with the end token, padded on the right."""
    queries = tokenizer.pad({"input_ids": prompt_ids}, return_tensors="pt").input_ids
    endings = [text + tokenizer.eos_token for text in RESPONSES]
    responses = tokenizer(endings, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt")
    return torch.cat([queries, responses.input_ids], dim=1), tokenizer.pad_token_id, queries.shape[1]


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
@pytest.mark.parametrize("form", ["plain", "unregistered", "chat"])
def test_ppo_gets_the_scorers_score_for_each_row(saved_model, policy_tokenizer, kind, form):
    from trl.experimental.utils import get_reward

    scorer = CardScorer.from_pretrained(saved_model(kind))
    adapter = PPORewardAdapter(scorer, policy_tokenizer)
    prompts, responses = PROMPTS, RESPONSES
    if form == "chat":
        prompts = [[{"role": "user", "content": text}] for text in PROMPTS]
        responses = [[{"role": "assistant", "content": text}] for text in RESPONSES]
    ids = policy_tokenizer(PROMPTS).input_ids if form == "unregistered" else list(map(adapter.encode_prompt, prompts))
    _, rewards, _ = get_reward(adapter, *rollouts(policy_tokenizer, ids))
    assert rewards.tolist() == pytest.approx(scorer.score(prompts, responses), abs=1e-4)


def test_the_stock_trainer_logs_the_scorers_mean(backbone, saved_model, policy_tokenizer, tmp_path):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    scorer = CardScorer.from_pretrained(saved_model("bert"))
    adapter = PPORewardAdapter(scorer, policy_tokenizer)
    prompts = [tiny.as_chat(row)["prompt"] for row in tiny.pairs(4)]
    seen = []
    scorer.model.register_forward_hook(
        lambda _, __, given, output: seen.append((given["input_ids"], output.logits)), with_kwargs=True
    )
    sizes = {"per_device_train_batch_size": 4, "total_episodes": 4, "response_length": 5, "num_sample_generations": 0}
    trainer = PPOTrainer(
        args=PPOConfig(str(tmp_path), use_cpu=True, bf16=False, stop_token="eos", **sizes),
        processing_class=policy_tokenizer,
        model=AutoModelForCausalLM.from_pretrained(backbone("llama")),
        ref_model=None,
        value_model=AutoModelForSequenceClassification.from_pretrained(backbone("llama"), num_labels=1),
        reward_model=adapter,
        train_dataset=[{"input_ids": adapter.encode_prompt(prompt)} for prompt in prompts],
    )
    trainer.train()
    ((input_ids, rewards),) = seen
    assert all(text.startswith("human :") for text in scorer.tokenizer.batch_decode(input_ids))
    assert trainer.state.log_history[0]["objective/scores"] == pytest.approx(float(rewards.mean()), abs=1e-4)


def test_mistakes_that_would_give_wrong_rewards_are_refused(backbone, saved_model, policy_tokenizer):
    from trl.experimental.utils import get_reward

    scorer = CardScorer.from_pretrained(saved_model("llama"), device="cpu")
    batch = rollouts(policy_tokenizer, policy_tokenizer(PROMPTS).input_ids)
    with pytest.raises(InputError, match="not its end token"):
        PPORewardAdapter(scorer, AutoTokenizer.from_pretrained(backbone("gpt2")))
    with pytest.raises(InputError, match="no known prompt"):
        get_reward(PPORewardAdapter(scorer, policy_tokenizer, [[{"role": "user", "content": "Hi"}]]), *batch)
    with pytest.raises(InputError, match="gave None or NaN"):
        get_reward(PPORewardAdapter(load_scorer(lambda _, texts: [None] * len(texts)), policy_tokenizer), *batch)
    with pytest.raises(ValueError, match="PPORewardAdapter"):
        get_reward(scorer.model, *batch)
