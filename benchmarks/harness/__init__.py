"""Flags, kept results and tables."""
