"""Threads, wake-ups, and the one source of ids."""
