"""The two trainers, the stages that run them, and their checkpoints."""
