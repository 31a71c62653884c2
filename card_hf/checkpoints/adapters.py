from card_hf.checkpoints.loading import with_adapter  # noqa: F401
