"""Both stages of CARD, as a script to copy. `card-hf train` runs the same trainers, and also chooses a strength.

    accelerate launch --config_file recipes/accelerate_configs/ddp.yaml recipes/train_card.py \
        --dataset pairs.jsonl --surrogate length --output_dir my-reward-model
"""

from dataclasses import dataclass, field

from transformers import HfArgumentParser
from trl import RewardConfig

from card_hf import CardRewardTrainer, CardVAETrainer, CardVAETrainingArguments


@dataclass
class Flags:
    dataset: str
    surrogate: list[str] = field(metadata={"action": "extend"})
    eval_dataset: str | None = None
    output_dir: str = "card-rm"
    backbone: str = "sentence-transformers/all-MiniLM-L6-v2"
    strength: float = 1.0
    use_cpu: bool = False


if __name__ == "__main__":
    (flags,) = HfArgumentParser(Flags, allow_abbrev=False).parse_args_into_dataclasses()
    bias = {"surrogate": flags.surrogate, "strength": flags.strength}
    shared = {"output_dir": flags.output_dir, "use_cpu": flags.use_cpu, "save_strategy": "no"}

    first = CardVAETrainer(flags.backbone, CardVAETrainingArguments(**shared), flags.dataset, **bias)
    first.train()

    args = RewardConfig(**shared, bf16=False)
    second = CardRewardTrainer(first.model.to_reward_model(), args, flags.dataset, flags.eval_dataset, **bias)
    second.train()
    second.save_model()
    second.create_model_card()
