"""Stage 1: the VAE, its decoders, the flow prior and HSIC."""
