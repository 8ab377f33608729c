"""Real engines under random faults, and then an account of every file: `python -m soak --help`.

It needs Linux. docs/auditing.md says what it does, and has the figures.
"""
