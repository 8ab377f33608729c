"""The fault simulator: real engines on a simulated disk, under faults that all come from one seed.

It uses only public seams: `Store`, `FileSystem`, `Clock` and `Environment`. See docs/fault-simulator.md.
"""
