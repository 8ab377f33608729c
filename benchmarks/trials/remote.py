"""A folder on a server that is 20 ms away."""

import asyncio
import base64
import getpass
import logging
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.trials.tools import Figures, expect
from benchmarks.trials.with_jobflow import SQLITE
from jobflow import Engine, Job
from jobflow.pollers import Folder, Quiet

LATENCY = 0.02
FORK = multiprocessing.get_context("fork")
CONTENT, PASSWORD = b"<invoice/>", "not-a-secret"

Served = Iterator[tuple[str, dict[str, Any]]]


class Link:
    """A port in front of a server. It holds back what a client sends, and counts its round trips."""

    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.server_port = free.getsockname()[1]
        self.trips, self.waited = FORK.Value("i"), FORK.Value("d")
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        FORK.Process(target=lambda: asyncio.run(self._serve(listener)), daemon=True).start()

    async def _serve(self, listener: socket.socket) -> None:
        await (await asyncio.start_server(self._carry, sock=listener)).serve_forever()

    async def _carry(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.server_port)
        asked_at = None

        async def ask() -> None:
            nonlocal asked_at
            while data := await from_client.read(1 << 16):
                if asked_at is None:  # else it is more of the same request
                    asked_at = time.perf_counter()
                    self.trips.value += 1
                    await asyncio.sleep(LATENCY)
                to_server.write(data)
            to_server.close()

        async def answer() -> None:
            nonlocal asked_at
            while data := await from_server.read(1 << 16):
                if asked_at is not None:
                    self.waited.value += time.perf_counter() - asked_at
                asked_at = None
                to_client.write(data)
            to_client.close()

        await asyncio.gather(ask(), answer(), return_exceptions=True)

    @contextmanager
    def to(self, *command: object, **environment: str) -> Iterator[None]:
        """Run the server."""
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        with subprocess.Popen(list(map(str, command)), env=os.environ | environment, **quiet) as server:
            try:
                while server.poll() is None:
                    with suppress(OSError), socket.create_connection(("127.0.0.1", self.server_port)):
                        break
                    time.sleep(0.1)
                expect("the server's exit code", server.poll(), None)
                yield
            finally:
                server.terminate()


def program(name: str) -> str:
    if not (path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        raise SystemExit(f"This case needs {name}. Install it, and put it on the PATH.")
    return path


def _on_disk(names: list[str]) -> Path:
    (inbox := Path("served/inbox").absolute()).mkdir(parents=True)
    for name in names:
        (inbox / name).write_bytes(CONTENT)
    return inbox


def _s3(names: list[str], link: Link) -> Served:
    import boto3

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    moto = "from moto.server import *; run_simple('127.0.0.1', {}, create_backend_app('s3'), threaded=True)"
    with link.to(sys.executable, "-c", moto.format(link.server_port)):
        client = boto3.Session("a", PASSWORD, region_name="us-east-1").client(
            "s3", endpoint_url=f"http://127.0.0.1:{link.server_port}"
        )
        client.create_bucket(Bucket="scans")
        for name in names:
            client.put_object(Bucket="scans", Key=f"inbox/{name}", Body=CONTENT)
        options = {"key": "a", "secret": PASSWORD, "endpoint_url": f"http://127.0.0.1:{link.port}"}
        yield "s3://scans/inbox", options


def _azure(names: list[str], link: Link) -> Served:
    from azure.storage.blob import BlobServiceClient

    key = base64.b64encode(PASSWORD.encode()).decode()
    login = f"AccountName=test;AccountKey={key};BlobEndpoint=http://127.0.0.1:{{}}/test"
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent", "--loose"]
    address = ["--blobHost", "127.0.0.1", "--blobPort", link.server_port]
    with link.to(program("azurite-blob"), *flags, *address, AZURITE_ACCOUNTS=f"test:{key}"):
        container = BlobServiceClient.from_connection_string(login.format(link.server_port)).create_container(
            "scans"
        )
        for name in names:
            container.upload_blob(f"inbox/{name}", CONTENT)
        yield "az://scans/inbox", {"connection_string": login.format(link.port)}


def _ftp(names: list[str], link: Link) -> Served:
    login = ["-u", "a", "-P", PASSWORD, "-d", _on_disk(names).parent, "-w"]
    with link.to(sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", link.server_port, *login):
        yield f"ftp://a:{PASSWORD}@127.0.0.1:{link.port}/inbox", {}


def _sftp(names: list[str], link: Link) -> Served:
    inbox, key, hosts = _on_disk(names), Path("key").absolute(), Path("hosts").absolute()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    hosts.write_text(f"[127.0.0.1]:{link.port} {Path('key.pub').read_text()}")
    settings = {"ListenAddress": f"127.0.0.1:{link.server_port}", "HostKey": key, "PidFile": "none"}
    settings |= {"AuthorizedKeysFile": f"{key}.pub", "StrictModes": "no", "Subsystem": "sftp internal-sftp"}
    Path("config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # as root, sshd insists on it
    with link.to(program("sshd"), "-D", "-f", Path("config").absolute()):
        options = {"key_filename": str(key), "known_hosts": hosts, "allow_agent": False}
        yield f"sftp://{getpass.getuser()}@127.0.0.1:{link.port}{inbox}", options


def _smb(names: list[str], link: Link) -> Served:
    here, user = Path.cwd(), getpass.getuser()
    config = ["[global]", "interfaces = 127.0.0.1", "bind interfaces only = yes", "load printers = no"]
    config += [f"{kind} directory = {here}" for kind in ("lock", "state", "cache", "pid")]
    config += [f"private dir = {here}", f"ncalrpc dir = {here}/rpc", f"log file = {here}/log"]
    config += ["[scans]", f"path = {_on_disk(names).parent}", "read only = no"]
    (file := here / "config").write_text("\n".join(config))
    add_user = [program("pdbedit"), "-s", file, "-a", "-t", "-u", user]
    subprocess.run(add_user, input=f"{PASSWORD}\n" * 2, text=True, check=True, capture_output=True)
    with link.to(program("smbd"), "-F", "-s", file, "-p", link.server_port):
        yield f"smb://{user}@127.0.0.1:{link.port}/scans/inbox", {"password": PASSWORD}


def folder(n: int, kind: str) -> Figures:
    logging.basicConfig(level=logging.WARNING)
    link, serve = Link(), {"S3": _s3, "Azure": _azure, "FTP": _ftp, "SFTP": _sftp, "SMB": _smb}[kind]
    with contextmanager(serve)([f"{number}.xml" for number in range(n)], link) as (url, options):
        poller = Folder(url, storage_options=options, ready=Quiet(0.01))
        job = Job("read", lambda item: len(item.file.read_bytes()), poller=poller, concurrency=8)
        began = time.perf_counter()
        expect("files done", asyncio.run(Engine([job], store=SQLITE).drain()).done, n)
        seconds = time.perf_counter() - began
    return {
        "per_second": n / seconds,
        "requests": link.trips.value / n,
        "in_flight": link.waited.value / seconds,
    }
