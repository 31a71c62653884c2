"""Other people's models: their families, files, weights and adapters."""
