"""Finding the latents that all annotators share, with no surrogate (the paper's Theorem 2)."""
