"""`python -m examples.desk [PORT]` serves the desk to this machine only."""

import sys

import uvicorn

from .app import app

uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000)
