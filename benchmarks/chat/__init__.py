"""Debiasing a chat reward model in place, beside its peers."""
