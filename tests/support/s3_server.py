"""Runs moto's S3 on loopback: `python s3_server.py PORT`."""

import logging
import sys

from moto.server import create_backend_app
from werkzeug.serving import run_simple

if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    run_simple("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True)
