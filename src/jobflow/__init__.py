"""Unattended document and task processing that never loses a file."""
