"""`train`: from preference rows to a reward model."""
