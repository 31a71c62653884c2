"""From texts to token ids and features, with their cache."""
