"""The distinct texts of a job, with their pairs, groups, folds, surrogate values and edits."""
