"""Corrections for rewards that have no weights."""
