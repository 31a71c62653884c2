"""Each task's data and figures, and nothing about the methods that run on it."""
