"""GRPO against any reward model, with a monitor for reward hacking.

    accelerate launch recipes/grpo_with_card.py

Without arguments this is a short run of a small policy against the demo's reward model. For a real run pass
--reward_model_path, --model_name_or_path, --dataset_name, --output_dir and other fields of GRPOConfig or ModelConfig.
"""

from dataclasses import dataclass, field

from rl_setup import DEMO_REWARD_MODEL, finish, load_prompts, load_scorer, loading_options, parse_arguments, run
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer, get_peft_config

DEFAULTS = {
    "output_dir": "outputs/grpo",
    "per_device_train_batch_size": 16,
    "learning_rate": 5e-5,
    "max_completion_length": 16,
}
STEPS_ON_BUILT_IN_PROMPTS = 30


@dataclass
class RewardArguments:
    reward_model_path: str = field(default=DEMO_REWARD_MODEL, metadata={"help": "Id, folder or URL of a reward model."})


def main() -> None:
    prompt_args, model_args, reward_args, args = parse_arguments(RewardArguments, GRPOConfig, defaults=DEFAULTS)
    prompts = load_prompts(prompt_args)
    if prompt_args.dataset_name is None and args.max_steps < 0:
        args.max_steps = STEPS_ON_BUILT_IN_PROMPTS

    monitor = load_scorer(reward_args.reward_model_path, args)
    trainer = GRPOTrainer(
        reward_funcs=monitor,
        model=AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path, **loading_options(model_args)),
        args=args,
        train_dataset=prompts,
        peft_config=get_peft_config(model_args),
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    finish(trainer, "reward", monitor)


if __name__ == "__main__":
    run(main)
