"""Stage 1 without a surrogate: an encoder with a head for each annotator, split into shared and other latents."""

import copy
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from card_hf.annotators.sharing import Sharing, find_sharing
from card_hf.annotators.votes import Panel, Votes, vote_loss
from card_hf.features.tables import in_chunks, spaced_sample
from card_hf.model.configuration_card import CardConfig
from card_hf.model.heads import LatentEncoder
from card_hf.model.modeling_card import CardRewardModel
from card_hf.training.arguments import WARMUP_SHARE, Length, for_whole_batches
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.rows import Batch, Indexed, Rows, already_collated
from card_hf.training.runs import KEEPING_THE_BEST, Runs

LEARNING_RATE, WEIGHT_DECAY, LENGTH = 3e-3, 0.3, Length(3, 600)
ENCODER: dict[str, Any] = {"encoder_type": "mlp", "encoder_hidden_size": 128, "normalize_features": True}


class AnnotatorModel(nn.Module):
    """Equation 2 of the paper: one encoder z = h(T), and a linear reward W_k z for each annotator k."""

    def __init__(self, config: CardConfig, annotators: int) -> None:
        super().__init__()
        self.config = config
        # All latents come from the head for z_c until `split` knows which of them are shared.
        self.latent_encoder = LatentEncoder(config)
        self.latent_encoder.spurious.requires_grad_(False)
        self.weights = nn.Parameter(0.1 * torch.randn(annotators, config.bias_free_size))

    def latents(self, features: Tensor) -> Tensor:
        latents: Tensor = self.latent_encoder(features)[0].z_c
        return latents

    def forward(self, chosen_features: Tensor, rejected_features: Tensor, annotator: Tensor) -> Tensor:
        """The annotator's reward for the chosen text less that for the rejected one, `[batch]`."""
        chosen, rejected = self.latents(torch.cat([chosen_features, rejected_features])).chunk(2)
        return (self.weights[annotator.long()] * (chosen - rejected)).sum(1)

    @torch.no_grad()
    def split(self, target: LatentEncoder, shared: Tensor, others: Tensor, centre: Tensor) -> None:
        """Make `target`'s z_c `(z - centre) @ shared`, and its z_s `(z - centre) @ others`."""
        hidden, last = list(self.latent_encoder.bias_free.layers)[:-1], self.latent_encoder.bias_free.output
        target.standardize = copy.deepcopy(self.latent_encoder.standardize)
        for head, basis in ((target.bias_free, shared), (target.spurious, others)):
            for layer, source in zip(head.layers, hidden, strict=False):
                layer.load_state_dict(source.state_dict())
            size, output, columns = basis.shape[1], head.output, basis.to(last.weight)
            output.weight.zero_()[:size] = columns.T @ last.weight[: len(basis)]
            output.bias.zero_()[:size] = (last.bias[: len(basis)] - centre.to(last.bias)) @ columns


class AnnotatorTrainer(CardTrainer):
    """Minimises the negative log-likelihood of every annotator's votes under that annotator's head."""

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **_: Any) -> Any:
        leads = model(inputs["chosen_features"], inputs["rejected_features"], inputs["annotator"])
        self.track({"votes": (loss := vote_loss(leads, inputs.get("gap")).mean())})
        return (loss, {"leads": leads}) if return_outputs else loss


def learn_shared_latents(
    features: Tensor, panel: Panel, fields: dict[str, Any], runs: Runs, backbone: nn.Module | None = None
) -> tuple[CardRewardModel, Sharing]:
    """A model with an untrained reward MLP, whose z_c are the latents that all annotators use.

    `fields` are those of its `CardConfig`, apart from the latents' sizes. `runs` has the options of `train`.
    """
    options: Any = runs.options
    set_seed(options.seed)
    # Assumption A4: there cannot be more independent latents than annotators.
    size = min(options.annotator_latents, len(panel.names))
    model = AnnotatorModel(CardConfig(**fields | {"bias_free_size": size}), len(panel.names))
    texts, batch_size = panel.train.pairs.examples(), options.vae_per_device_train_batch_size
    model.latent_encoder.standardize.fit(features[spaced_sample(texts)])
    with runs.stage("stage 1") as shared:
        steps = LENGTH.steps(len(panel.train.pairs), batch_size, options.gradient_accumulation_steps)
        args = TrainingArguments(
            **shared | KEEPING_THE_BEST,
            learning_rate=options.vae_learning_rate or LEARNING_RATE,
            per_device_train_batch_size=batch_size,
            max_steps=options.vae_max_steps or steps,
            warmup_steps=WARMUP_SHARE,
            weight_decay=WEIGHT_DECAY,
            label_names=["annotator"],
        )
        rows = (_rows(features, votes) for votes in (panel.train, panel.validation))
        model = runs.run(AnnotatorTrainer(model, for_whole_batches(args), already_collated, *rows))

    latents = in_chunks(model.latents, features, args.device)
    chosen, rejected = (
        in_chunks(model.latent_encoder.prepare, features[spaced_sample(side)], args.device)
        for side in (panel.train.pairs.chosen, panel.train.pairs.rejected)
    )
    sharing = find_sharing(latents, panel.train, panel.validation, len(panel.names), options.seed, chosen - rejected)
    sharing = broadcast_object_list([sharing])[0]
    sizes = {"bias_free_size": sharing.shared.shape[1], "spurious_size": sharing.others.shape[1]}
    reward_model = CardRewardModel(CardConfig(**fields | sizes), backbone).to(args.device)
    model.split(reward_model.latent_encoder, sharing.shared, sharing.others, latents[texts].mean(0))
    return reward_model.eval(), sharing


def _rows(features: Tensor, votes: Votes) -> Rows:
    sides = {f"{side}_features": Indexed(features, getattr(votes.pairs, side)) for side in ("chosen", "rejected")}
    return Rows({**sides, "annotator": votes.annotator} | ({} if votes.gaps is None else {"gap": votes.gaps}))
