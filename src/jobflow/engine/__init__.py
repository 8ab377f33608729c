"""Runs jobs inside the host application. `assembly.py` lists the services that do the work."""

from jobflow.engine.drain import Summary
from jobflow.engine.engine import Engine

__all__ = ["Engine", "Summary"]
