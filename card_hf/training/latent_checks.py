"""Whether a VAE with a token decoder has learnt anything, judged on held-out texts."""

from dataclasses import dataclass

import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor

from card_hf.corpus.corpus import Corpus
from card_hf.features.extractor import TextFeatures
from card_hf.scoring.tokens import pad
from card_hf.vae.hsic import unbiased_dependence
from card_hf.vae.modeling import CardVAE

DECODED_TEXTS, PROBED_TEXTS = 128, 2048
SMALLEST_USE = 0.1  # in nats for each token


@dataclass(frozen=True)
class LatentCheck:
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
def check_latents(vae: CardVAE, texts: TextFeatures, features: Tensor, corpus: Corpus) -> LatentCheck:
    """`features` are those of the backbone as stage 1 left it."""
    assert texts.decoder_ids is not None
    generator = torch.Generator().manual_seed(0)
    seen, unseen = (
        part[torch.randperm(len(part), generator=generator)[:PROBED_TEXTS]]
        for part in (corpus.stage_one, corpus.validation.examples())
    )
    known, held_out = (vae.encode(features=features[part].to(vae.device)) for part in (seen, unseen))
    z = torch.cat(held_out, dim=1)[:DECODED_TEXTS]
    ids, mask = (part.to(vae.device) for part in pad([texts.decoder_ids[i] for i in unseen[:DECODED_TEXTS].tolist()]))
    own, other = (float(vae.reconstructor(each, ids, mask).sum() / mask.sum()) for each in (z, z.roll(1, dims=0)))

    values = corpus.values()
    in_z_c, in_z_s = (
        float(unbiased_dependence(part.cpu(), values[unseen])) if len(unseen) > 3 else 0.0 for part in held_out
    )
    probe = RidgeCV([1e-2, 1, 1e2, 1e4, 1e6]).fit(known.z_c.cpu().double(), values[seen])
    return LatentCheck(
        own, other, in_z_c, in_z_s, max(float(probe.score(held_out.z_c.cpu().double(), values[unseen])), 0.0)
    )
