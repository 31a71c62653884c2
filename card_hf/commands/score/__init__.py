"""`card-hf score`."""
