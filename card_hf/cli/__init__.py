"""The `card-hf` command: argument parsing and printing, nothing else."""
