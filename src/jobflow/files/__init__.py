"""Filesystems, readiness and the life of a file."""
