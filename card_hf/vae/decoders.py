"""The decoders p(T | z). Each returns one negative log-likelihood per text, in nats and up to a constant."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel

from card_hf.model.heads import build_mlp
from card_hf.vae.configuration import CardVAEConfig

# A batch of 240 texts would hold gigabytes of activations and logits at once.
TOKENS_PER_CHUNK = 2048


class FeatureDecoder(nn.Module):
    """Reconstructs the backbone's standardised features, under Gaussian noise of unit variance."""

    def __init__(self, config: CardVAEConfig) -> None:
        super().__init__()
        # A linear encoder gets a linear decoder: anything stronger could hide S where no linear map removes it.
        hidden_sizes = [config.encoder_hidden_size] * 2 if config.encoder_type == "mlp" else []
        self.layers = build_mlp(config.latent_size, *hidden_sizes, config.feature_size)

    def forward(self, z: Tensor, features: Tensor) -> Tensor:
        return 0.5 * (self.layers(z) - features).square().sum(1)


class TokenDecoder(nn.Module):
    """The paper's decoder: an MLP projects z into the input embeddings of a frozen causal language model."""

    def __init__(self, config: CardVAEConfig, language_model: PreTrainedModel | None = None) -> None:
        super().__init__()
        if language_model is None:
            language_model = AutoModelForCausalLM.from_config(config.language_model_config)
        self.language_model = language_model
        # A model collects these from its direct children only, and would reload the output embeddings at random.
        self.all_tied_weights_keys = {
            f"language_model.{target}": f"language_model.{source}"
            for target, source in language_model.all_tied_weights_keys.items()
        }
        self.prefix_length = config.prefix_length
        self.window_size = getattr(language_model.config, "max_position_embeddings", 1024) - config.prefix_length
        embedding_size = language_model.get_input_embeddings().embedding_dim
        self.projection = build_mlp(config.latent_size, embedding_size, config.prefix_length * embedding_size)
        self.vocabulary: list[int] | None = config.decoder_vocabulary
        if self.vocabulary is not None:
            # A frozen model learns to read a prefix only slowly. This way z has a use from the first step on.
            self.layers = build_mlp(config.latent_size, language_model.get_output_embeddings().in_features)

    def forward(self, z: Tensor, token_ids: Tensor, mask: Tensor) -> Tensor:
        """Token cross-entropy summed over each text, `[batch]`, for ids and a mask that are padded on the right.

        A text longer than the language model's window is decoded window by window, each from z.
        """
        budget = getattr(self.language_model.eval(), "max_batch_tokens", TOKENS_PER_CHUNK)
        prefixes = self.projection(z).view(len(z), self.prefix_length, -1)
        shifts = z[:, :0] if self.vocabulary is None else self.layers(z)
        # Adding zero keeps both in the graph when every text is empty.
        losses = 0.0 * (prefixes.sum((1, 2)) + shifts.sum(1))
        for ids, attended in zip(token_ids.split(self.window_size, 1), mask.split(self.window_size, 1), strict=True):
            lengths = attended.sum(1)
            remaining = lengths.argsort(descending=True)[: int(lengths.count_nonzero())]
            while len(remaining):
                width = int(lengths[remaining[0]])
                count = max(budget // width, 1)
                rows, remaining = remaining[:count], remaining[count:]
                chunk = (prefixes[rows], shifts[rows], ids[rows, :width], attended[rows, :width].bool())
                # The last chunk is the first that the backward pass needs, so it is kept and not recomputed.
                if len(remaining) and torch.is_grad_enabled():
                    chunk_losses = checkpoint(self._cross_entropy, *chunk, use_reentrant=False)
                else:
                    chunk_losses = self._cross_entropy(*chunk)
                losses = losses.index_add(0, rows, chunk_losses)
        return losses

    def _cross_entropy(self, prefixes: Tensor, shifts: Tensor, token_ids: Tensor, mask: Tensor) -> Tensor:
        token_ids = token_ids.masked_fill(~mask, 0)
        embeddings = self.language_model.get_input_embeddings()(token_ids[:, :-1])
        inputs = torch.cat([prefixes.to(embeddings.dtype), embeddings], dim=1)
        # Padding comes last, where causal attention keeps it from every real token.
        if self.vocabulary is None:
            logits = self.language_model(inputs_embeds=inputs, use_cache=False).logits[:, self.prefix_length - 1 :]
        else:
            states = self.language_model.base_model(inputs_embeds=inputs, use_cache=False).last_hidden_state
            states = states[:, self.prefix_length - 1 :] + shifts[:, None].to(states.dtype)
            # The output layer is half of a small model's cost, and most of its rows are tokens that no text has.
            choices = torch.cat([token_ids.new_tensor(self.vocabulary), token_ids.flatten()]).unique()
            logits = states @ self.language_model.get_output_embeddings().weight[choices].T
            token_ids = torch.searchsorted(choices, token_ids.contiguous())
        losses = nn.functional.cross_entropy(logits.flatten(0, 1).float(), token_ids.flatten(), reduction="none")
        return (losses.view_as(token_ids) * mask).sum(1)
