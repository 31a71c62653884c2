"""Trains both stages with plain SGD and saves the result, so that different launches can be compared."""

import sys

import torch
from safetensors.torch import save_file
from transformers import TrainingArguments

import card_hf

ROWS = 32


def train(folder, stage, *, rows=ROWS, **settings):
    """Each parameter's change, which under SGD is proportional to the sum of its gradients."""
    torch.manual_seed(0)
    settings = {
        "output_dir": str(folder),
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "num_train_epochs": 2,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    } | settings
    sizes = {"feature_size": 6, "bias_free_size": 3, "spurious_size": 2}
    if stage == 1:
        widths = {"features": 6, "twin_features": 6, "surrogates": 1, "noise": 5}
        model, trainer_class = card_hf.CardVAE(card_hf.CardVAEConfig(**sizes)), card_hf.CardVAETrainer
        args = card_hf.CardVAETrainingArguments(**{"hsic_weight": 3.0, "warmup_steps": 0} | settings)
    else:
        widths = {"chosen_z_c": 3, "rejected_z_c": 3}
        model, trainer_class = card_hf.CardRewardModel(card_hf.CardConfig(**sizes)), card_hf.CardRewardTrainer
        args = TrainingArguments(**settings)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    trainer_class(model, args, {name: torch.randn(rows, width) for name, width in widths.items()}).train()
    return {name: parameter.detach() - before[name] for name, parameter in model.named_parameters()}


if __name__ == "__main__":
    for stage in (1, 2):
        changes = train(sys.argv[1], stage, per_device_train_batch_size=8)
        assert torch.distributed.get_world_size() == 2
        save_file(changes, f"{sys.argv[1]}/stage{stage}-rank{torch.distributed.get_rank()}.safetensors")
    torch.distributed.destroy_process_group()
