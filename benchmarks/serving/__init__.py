"""`card-hf serve` under the loads of an RL run."""
