"""A folder on a server that takes 20 ms to answer."""

import logging
import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.trials.tools import Figures, expect
from benchmarks.trials.with_jobflow import SQLITE
from jobflow import Engine, Job
from jobflow.pollers import Folder, Quiet

LATENCY = 0.02
FORK = multiprocessing.get_context("fork")


class Meter:
    """Delays each request, and counts them."""

    def __init__(self) -> None:
        self.requests = FORK.Value("i")

    def delay(self) -> None:
        with self.requests.get_lock():
            self.requests.value += 1
        time.sleep(LATENCY)


@contextmanager
def _s3(names: list[str], meter: Meter) -> Iterator[tuple[str, dict[str, Any]]]:
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    moto, backend = create_backend_app("s3"), s3_backends["123456789012"]["aws"]
    backend.create_bucket("scans", "us-east-1")
    for name in names:
        backend.put_object("scans", f"inbox/{name}", b"<invoice/>")
    server = make_server("127.0.0.1", 0, lambda *request: meter.delay() or moto(*request), threaded=True)
    (process := FORK.Process(target=server.serve_forever, daemon=True)).start()
    yield "s3://scans/inbox", {"key": "a", "secret": "b", "endpoint_url": f"http://127.0.0.1:{server.port}"}
    process.kill()


@contextmanager
def _ftp(names: list[str], meter: Meter) -> Iterator[tuple[str, dict[str, Any]]]:
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import ThreadedFTPServer

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

        def pre_process_command(self, *command: Any) -> None:
            meter.delay()
            super().pre_process_command(*command)

        def ftp_CWD(self, path: str) -> None:  # its own changes the folder of the whole process
            self.fs.cwd = self.fs.fs2ftp(path)
            self.respond("250 OK" if os.path.isdir(path) else "550 No such file or directory.")

    (inbox := Path("ftp/inbox").absolute()).mkdir(parents=True)
    for name in names:
        (inbox / name).write_text("<invoice/>")
    Handler.authorizer.add_user("a", "b", str(inbox.parent), perm="elradfmwMT")
    server = ThreadedFTPServer(("127.0.0.1", 0), Handler)
    (process := FORK.Process(target=server.serve_forever, daemon=True)).start()
    yield f"ftp://a:b@127.0.0.1:{server.address[1]}/inbox", {}
    process.kill()


async def folder(n: int, kind: str) -> Figures:
    logging.basicConfig(level=logging.WARNING)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    meter = Meter()
    with {"S3": _s3, "FTP": _ftp}[kind]([f"{number}.xml" for number in range(n)], meter) as (url, options):
        poller = Folder(url, storage_options=options, ready=Quiet(0.01))
        job = Job("read", lambda item: len(item.file.read_bytes()), poller=poller, concurrency=8)
        began = time.perf_counter()
        expect("files done", (await Engine([job], store=SQLITE).drain()).done, n)
        seconds = time.perf_counter() - began
    requests = meter.requests.value
    return {"per_second": n / seconds, "requests": requests / n, "in_flight": requests * LATENCY / seconds}
