"""The fault simulator: real engines on a simulated disk, under faults that all come from one seed.

The engines see it only through public seams: `Store`, `FileSystem`, `Clock` and `Environment`.
See docs/fault-simulator.md.
"""
