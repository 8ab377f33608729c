"""A real PostgreSQL for tests: the fixtures `postgres_server` and `postgres_url`."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest


class LocalServer:
    """A server of our own, in a temporary folder on loopback. Each xdist worker has one."""

    def __init__(self, programs):
        self._programs = programs
        # pytest's folders are closed to other users, and PostgreSQL refuses to run as root.
        self.folder = Path(tempfile.mkdtemp(prefix="jobflow-postgres-"))
        self._as_owner = []
        if os.geteuid() == 0:
            shutil.chown(self.folder, "postgres")
            self._as_owner = [shutil.which("runuser") or "/usr/sbin/runuser", "-u", "postgres", "--"]
        # Bound but not listening, this keeps other tests from being given the port while the server is down.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

        self._run("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-locale", "-N")
        with (self.folder / "data/postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '127.0.0.1'\nport = {self.port}\n")
            settings.write("unix_socket_directories = ''\n")

    @property
    def running(self):
        return (self.folder / "data/postmaster.pid").exists()

    def start(self):
        if not self.running:
            self._run("pg_ctl", "start", "--wait", "--log", str(self.folder / "log"))

    def stop(self, mode="fast"):
        """`mode="immediate"` is a crash: the next start recovers from the log."""
        if self.running:
            self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def remove(self):
        self.stop("immediate")
        self._reservation.close()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [*self._as_owner, self._programs / program, *arguments, "-D", self.folder / "data"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        if done.returncode:
            log = self.folder / "log"
            raise RuntimeError(f"{program} failed: {done.stderr}{log.read_text() if log.exists() else ''}")


class GivenServer:
    """The server in JOBFLOW_TEST_DSN. It is not ours to stop, so tests that need to are skipped."""

    def __init__(self, dsn):
        from psycopg.conninfo import conninfo_to_dict

        self.url = (
            dsn if "://" in dsn else f"postgresql:///?{urlencode(conninfo_to_dict(dsn), quote_via=quote)}"
        )

    def start(self):
        pass

    def stop(self, mode="fast"):
        pytest.skip("this test stops the server, and JOBFLOW_TEST_DSN names one that is not ours")

    restart = stop


def _unavailable(reason):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{reason}, and CI must test PostgreSQL", pytrace=False)
    pytest.skip(reason)


def installed_programs():
    """The folder of the newest server that Debian's packages installed, or None."""
    found = [initdb.parent for initdb in Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    return max(found, key=lambda programs: float(programs.parent.name), default=None)


@pytest.fixture(scope="session")
def postgres_server():
    """A running server, with `url`, `stop()`, `start()` and `restart()`."""
    try:
        import psycopg  # noqa: F401
    except ImportError:
        _unavailable("psycopg is missing: install the extra 'postgres'")
    if dsn := os.environ.get("JOBFLOW_TEST_DSN"):
        yield GivenServer(dsn)
        return
    programs = installed_programs()
    if programs is None:
        _unavailable("there is no PostgreSQL: install Debian's postgresql, or set JOBFLOW_TEST_DSN")
    server = LocalServer(programs)
    try:
        server.start()
        yield server
    finally:
        server.remove()


@pytest.fixture
def postgres_url(postgres_server):
    """A store URL that names a fresh schema. For psycopg itself, use `postgres_server.url`."""
    import psycopg

    schema = f"test_{uuid.uuid4().hex}"
    yield f"{postgres_server.url}{'&' if '?' in postgres_server.url else '?'}schema={schema}"
    postgres_server.start()  # in case the test left it stopped
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        connection.execute("SET lock_timeout = '10s'")
        connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
