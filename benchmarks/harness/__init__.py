"""Flags, kept results, tables and plots."""
