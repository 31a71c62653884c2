"""PPO against any reward model, on TRL's own `PPOTrainer`, with a monitor for reward hacking.

    pip install ".[ppo]"
    accelerate launch recipes/ppo_with_card.py

Without arguments this is a short run of a small policy against the demo's reward model. For a real run pass
--reward_model_path, --model_name_or_path, --dataset_name, --output_dir and any other field of PPOConfig or ModelConfig.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import trl
from packaging.version import Version

if Version(trl.__version__) >= Version("1.13.dev0"):
    sys.exit(
        f'TRL {trl.__version__} has no PPOTrainer. Run pip install ".[ppo]" in the card_hf checkout to get TRL 1.12, '
        "or use recipes/grpo_with_card.py."
    )

from peft import get_peft_model
from rl_setup import finish, load_prompts, load_scorer, loading_options, parse_arguments, run
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed
from trl.experimental.ppo import PPOConfig, PPOTrainer

from card_hf import HackingMonitor, InputError, PPORewardAdapter
from card_hf.model.backbones import loading_whole

DEFAULTS = {
    "output_dir": "outputs/ppo",
    "per_device_train_batch_size": 16,
    "learning_rate": 5e-5,
    "num_ppo_epochs": 1,
    "response_length": 16,
    "stop_token": "eos",
    "num_sample_generations": 0,
}
EPISODES_ON_BUILT_IN_PROMPTS = 320


class DistributedPPOTrainer(PPOTrainer):
    """TRL's own cannot save under DDP, DeepSpeed or FSDP, nor generate under FSDP."""

    model: Any
    monitor: HackingMonitor
    new_policy: Callable[[], Any]
    # `Trainer.__init__` sets this for saving, and `PPOTrainer` never calls it.
    is_distributed_loading_by_transformers = False

    @contextmanager
    def _unwrapped(self) -> Iterator[None]:
        wrapped, self.model = self.model, self.accelerator.unwrap_model(self.model)
        try:
            yield
        finally:
            self.model = wrapped

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs | self.monitor.metrics, *args, **kwargs)

    def train(self) -> None:
        if isinstance(self.model, FSDPModule):
            # A rollout calls the policy by itself, which would not gather the weights.
            self.policy_model.get_input_embeddings().register_forward_pre_hook(lambda *_: self.model.unshard())
        super().train()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        every, policy = self.accelerator.get_state_dict(self.model), self.policy_model
        if self.args.should_save:
            weights = {name.removeprefix("policy."): every[name] for name in every if name.startswith("policy.")}
            if self.is_peft_model and not (_internal_call and output_dir):
                # A bare adapter would not fit the base model on the Hub, which lacks the padding token.
                policy = get_peft_model(self.new_policy(), policy.active_peft_config)
                policy.load_state_dict(weights)
                policy = policy.merge_and_unload()
                policy.generation_config, weights = self.policy_model.generation_config, policy.state_dict()
            policy.save_pretrained(output_dir or self.args.output_dir, state_dict=weights)
            self.processing_class.save_pretrained(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        with self._unwrapped():
            super().create_model_card(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with self._unwrapped():
            return super().push_to_hub(*args, **kwargs)


def load_tokenizer(name: str, revision: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, padding_side="left")
    # PPO masks the padding token everywhere, so it must be one that no prompt or response holds.
    if tokenizer.pad_token_id in (None, tokenizer.eos_token_id):
        tokenizer.add_special_tokens({"pad_token": "<|ppo_padding|>"})
    return tokenizer


@loading_whole()
def load_model(auto_class: Any, model_args: trl.ModelConfig, tokenizer: Any, **options: Any) -> Any:
    # The same seed gives the policy and its reference the same embedding for a new padding token.
    set_seed(0)
    model = auto_class.from_pretrained(model_args.model_name_or_path, **loading_options(model_args), **options)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    model.config.pad_token_id = tokenizer.pad_token_id
    return model


def main() -> None:
    prompt_args, model_args, args = parse_arguments(PPOConfig, defaults=DEFAULTS)
    prompts = load_prompts(prompt_args)
    processes = args.distributed_state.num_processes
    batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * processes
    if len(prompts) < batch_size:
        # PPO drops a short batch, and would wait for a full one for ever.
        raise InputError(f"There are {len(prompts)} prompts, fewer than one batch of {batch_size}.")
    if prompt_args.dataset_name is None and args.total_episodes is None:
        args.total_episodes = EPISODES_ON_BUILT_IN_PROMPTS

    tokenizer = load_tokenizer(model_args.model_name_or_path, model_args.model_revision)
    monitor = load_scorer(args.reward_model_path, args)
    reward_model = PPORewardAdapter(monitor, tokenizer)
    dataset = [{"input_ids": reward_model.encode_prompt(prompt)} for prompt in prompts["prompt"]]

    peft_config = trl.get_peft_config(model_args)
    # With LoRA, TRL gets its reference by switching the adapter off, which fails under DDP.
    needs_reference = peft_config is not None and processes > 1
    new_policy = partial(load_model, AutoModelForCausalLM, model_args, tokenizer)
    os.environ["ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL"] = "true"
    # A rollout needs the whole policy anyway. DeepSpeed or FSDP shard it once it is loaded.
    with loading_whole():
        trainer = DistributedPPOTrainer(
            args=args,
            processing_class=tokenizer,
            model=new_policy(),
            ref_model=new_policy() if needs_reference else None,
            value_model=load_model(AutoModelForSequenceClassification, model_args, tokenizer, num_labels=1),
            reward_model=reward_model,
            train_dataset=dataset,
            eval_dataset=dataset[: args.per_device_eval_batch_size * processes],
            peft_config=peft_config,
        )
    trainer.monitor, trainer.new_policy = monitor, new_policy
    trainer.train()
    finish(trainer, "objective/scores", monitor)


if __name__ == "__main__":
    run(main)
