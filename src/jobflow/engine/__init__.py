"""Runs jobs inside the host application. Each file is one role; `supervisor.py` wires them together."""

from jobflow.engine.drain import Summary
from jobflow.engine.engine import Engine

__all__ = ["Engine", "Summary"]
