"""Scores for texts, for people and for TRL's trainers."""
