"""Run one trial and print its figures: `python -m benchmarks.trials module.function '{"n": 100}'`."""

import asyncio
import importlib
import inspect
import json
import sys

module, _, function = sys.argv[1].partition(".")
settings = json.loads(sys.argv[2])
figures = getattr(importlib.import_module(f"benchmarks.trials.{module}"), function)(**settings)
if inspect.iscoroutine(figures):
    if "url" in settings:
        import uvloop  # pgqueuer's own command runs on it, so every PostgreSQL trial does

        figures = uvloop.run(figures)
    else:
        figures = asyncio.run(figures)
print(json.dumps(figures))
