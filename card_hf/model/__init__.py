"""The reward model. These files travel to the Hub, so they import only torch, transformers and each other."""
