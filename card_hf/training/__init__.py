"""The trainers of both stages, their arguments and the feature cache."""
