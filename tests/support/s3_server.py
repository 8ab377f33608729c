"""Runs moto's S3 on loopback: `python s3_server.py PORT`.

For keys with "careless" in them it acts as some look-alikes do: it ignores `If-Match` on a delete, and gives
no ETag for a part that it has copied.
"""

import logging
import re
import sys

from moto.server import create_backend_app
from werkzeug.serving import run_simple

MOTO = create_backend_app("s3")


def application(environ, start_response):
    if "careless" not in environ["PATH_INFO"]:
        return MOTO(environ, start_response)
    if environ["REQUEST_METHOD"] == "DELETE":
        environ.pop("HTTP_IF_MATCH", None)
    body = b"".join(MOTO(environ, start_response))
    is_part = "HTTP_X_AMZ_COPY_SOURCE_RANGE" in environ
    return [re.sub(rb"<ETag>.*</ETag>", lambda tag: b" " * len(tag[0]), body) if is_part else body]


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    run_simple("127.0.0.1", int(sys.argv[1]), application, threaded=True)
