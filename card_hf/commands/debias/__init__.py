"""`debias`: correct an existing reward model."""
