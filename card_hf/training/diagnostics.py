"""Warnings that the data or the result cannot be trusted, each with its remedy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor

from card_hf.corpus.corpus import Corpus
from card_hf.corpus.surrogate_values import EncodedSurrogate
from card_hf.data.pairs import PairSet
from card_hf.evaluation.metrics import HIGHER, LOWER, SMALLEST_GROUP, is_equal_within_pairs, pair_groups
from card_hf.scoring.batching import pad
from card_hf.vae.hsic import unbiased_dependence
from card_hf.vae.modeling import CardVAE

SEPARATING_SHARE = 0.98
HIGH_DEPENDENCE = 0.05
MOST_PAIRS_FOR_PROBE = 4096
DECODED_TEXTS, PROBED_TEXTS = 128, 2048
SMALLEST_USE = 0.1  # of z to the decoder, in nats for each token


@dataclass(frozen=True)
class LatentCheck:
    """Whether a VAE with a token decoder has learnt anything, judged on held-out texts."""

    own_loss: float  # the decoder's, in nats for each token, from a text's own z
    other_loss: float  # from another text's
    in_z_c: float  # its dependence on S, as normalised HSIC
    in_z_s: float
    probed: float  # the share of S's variance that a linear probe still finds in z_c, however faint it is there

    def lines(self) -> list[str]:
        lines = [
            f"On held-out texts the decoder needs {self.own_loss:.2f} nats a token from a text's own z, and "
            f"{self.other_loss:.2f} from another's. The dependence on the surrogates (HSIC) is {self.in_z_c:.2f} "
            f"for z_c and {self.in_z_s:.2f} for z_s. A linear probe finds {self.probed:.0%} of their variance in z_c."
        ]
        if self.other_loss - self.own_loss < SMALLEST_USE:
            lines.append("Warning: the decoder has learnt next to nothing from z. Raise vae_max_steps.")
        return lines


@torch.no_grad()
def check_latents(vae: CardVAE, features: Tensor, decoder_ids: Sequence[Tensor], corpus: Corpus) -> LatentCheck:
    """`features` are those of the backbone as stage 1 left it."""
    generator = torch.Generator().manual_seed(0)
    seen, unseen = (
        part[torch.randperm(len(part), generator=generator)[:PROBED_TEXTS]]
        for part in (corpus.stage_one, corpus.validation.examples())
    )
    known, held_out = (vae.encode(features=features[part].to(vae.device)) for part in (seen, unseen))
    z = torch.cat(held_out, dim=1)[:DECODED_TEXTS]
    ids, mask = (part.to(vae.device) for part in pad([decoder_ids[i] for i in unseen[:DECODED_TEXTS].tolist()]))
    own, other = (float(vae.reconstructor(each, ids, mask).sum() / mask.sum()) for each in (z, z.roll(1, dims=0)))

    values = corpus.values()
    in_z_c, in_z_s = (
        float(unbiased_dependence(part.cpu(), values[unseen])) if len(unseen) > 3 else 0.0 for part in held_out
    )
    probe = RidgeCV([1e-2, 1, 1e2, 1e4, 1e6]).fit(known.z_c.cpu().double(), values[seen])
    return LatentCheck(
        own, other, in_z_c, in_z_s, max(float(probe.score(held_out.z_c.cpu().double(), values[unseen])), 0.0)
    )


def separation_warnings(corpus: Corpus, features: Tensor) -> list[str]:
    """One line for each surrogate that decides nearly every training pair, and has no twins to make up for it."""
    pairs, warnings = corpus.train, []
    for surrogate in corpus.without_twins:
        groups = pair_groups(surrogate, pairs)
        ways = [name for name in (HIGHER, LOWER) if name in groups and groups[name].float().mean() >= SEPARATING_SHARE]
        if (
            is_equal_within_pairs(surrogate, pairs)
            and not corpus.has_unlabeled
            and _picks_winner(surrogate, corpus, features)
        ):
            ways.append("its value tells which kind of response wins")
        warnings += [
            f"Warning: {surrogate.name} decides nearly every training pair ({way}), so these pairs cannot tell it "
            "from quality. Add pairs that go the other way, or unlabeled text in which the two are unrelated."
            for way in ways
        ]
    return warnings


def dependence_warnings(dependence: Mapping[str, float], strength: float, validation_pairs: int) -> list[str]:
    """One line for each surrogate that z_c still depends on, beyond what so few held-out texts show by chance."""
    remedy = "Add unlabeled text like the validation texts, or adapt the backbone with --tune lora"
    if strength < 1:
        remedy = "Raise the strength, or add unlabeled text like the validation texts"
    return [
        f"Warning: at strength {strength:g}, z_c still depends on {name} in held-out texts "
        f"(HSIC {value:.2f}), so the reward can too. {remedy}."
        for name, value in dependence.items()
        if strength > 0 and value > HIGH_DEPENDENCE + 2 / validation_pairs
    ]


def _picks_winner(surrogate: EncodedSurrogate, corpus: Corpus, features: Tensor) -> bool:
    """Whether one direction for each value of a row's S ranks the held-out pairs, where one for all rows does not."""
    step = 1 + (len(corpus.train) + len(corpus.validation)) // MOST_PAIRS_FOR_PROBE
    train, validation = corpus.train, corpus.validation
    chosen = torch.cat([train.chosen, validation.chosen])[::step]
    rejected = torch.cat([train.rejected, validation.rejected])[::step]
    held_out = torch.arange(len(chosen)) * step >= len(train)
    differences = features[chosen] - features[rejected]

    def ranked_rightly(group: Tensor) -> int:
        return int((differences[group & held_out] @ differences[group & ~held_out].sum(0) > 0).sum())

    groups = pair_groups(surrogate, PairSet(chosen, rejected, torch.zeros(len(chosen))))
    by_value, pooled = sum(map(ranked_rightly, groups.values())), ranked_rightly(torch.ones_like(held_out))
    return by_value >= SEPARATING_SHARE * int(held_out.sum()) and by_value - pooled >= SMALLEST_GROUP
