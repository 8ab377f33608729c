"""Deciding which items start, and recording their outcomes."""
