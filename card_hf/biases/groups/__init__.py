"""Surrogates for who is asking or is spoken of. Their edits swap one group for another."""
