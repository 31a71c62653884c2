"""The two trainers, the stages that run them, their checkpoints and the summary of a run."""
