"""What trials run on: a PostgreSQL server, a slow disk, and a description of the rest."""

import os
import platform
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import psycopg

PACKAGES = "jobflow-engine anyio psycopg watchfiles uvloop huey pgqueuer asyncpg APScheduler SQLAlchemy dbos"

SLOW_SYNC = """
#include <sys/syscall.h>
#include <unistd.h>
int fsync(int file) { usleep(1000); return syscall(SYS_fsync, file); }
int fdatasync(int file) { usleep(1000); return syscall(SYS_fdatasync, file); }
int syncfs(int file) { usleep(1000); return syscall(SYS_syncfs, file); }
"""

TIME_SYNCS = """
import ctypes, os, sqlite3, time, timeit
database = sqlite3.connect("probe.db", isolation_level=None)
database.executescript("PRAGMA journal_mode=wal; CREATE TABLE IF NOT EXISTS probe (x)")
file = os.open("probe", os.O_CREAT | os.O_WRONLY)
commit = lambda: database.execute("INSERT INTO probe VALUES (1)")
syncfs = ctypes.CDLL(None).syncfs
for sync in commit, lambda: os.fsync(file), lambda: os.fdatasync(file), lambda: syncfs(file):
    print(min(timeit.repeat(sync, number=1, repeat=50)) * 1000)
"""


def _sync_times(folder: Path, **environment: str) -> list[float]:
    """The least ms that a SQLite commit, an fsync, an fdatasync and a syncfs take."""
    command = [sys.executable, "-c", TIME_SYNCS]
    return list(
        map(float, subprocess.check_output(command, cwd=folder, env=os.environ | environment).split())
    )


def slow_disk(folder: Path) -> dict[str, str]:
    """The environment of a process in which every sync takes 1 ms longer."""
    library = str(folder / "slow_sync.so")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=SLOW_SYNC.encode(), check=True
    )
    if min(times := _sync_times(folder, LD_PRELOAD=library)) < 1:
        raise RuntimeError(f"The slow disk is not slow: a commit and each kind of sync took {times} ms.")
    return {"LD_PRELOAD": library}


def _postgres_programs() -> Path:
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    if debian := list(Path("/usr/lib/postgresql").glob("*/bin")):
        return max(debian, key=lambda programs: float(programs.parent.name))
    raise SystemExit("These cases need PostgreSQL. Install it, and put its initdb on the PATH.")


@contextmanager
def postgres() -> Iterator[str]:
    """The address of a server of our own, on loopback, with default settings."""
    programs = _postgres_programs()
    with tempfile.TemporaryDirectory(prefix="jobflow-postgres-") as folder:
        owner = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if owner:
            shutil.chown(folder, owner)

        def run(program: str, *arguments: str) -> None:
            command = [programs / program, *arguments, "-D", f"{folder}/data"]
            subprocess.run(command, cwd=folder, user=owner, stdout=subprocess.DEVNULL, check=True)

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        run("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "start", "--wait", "--log=log", f"--options=-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield f"postgresql://postgres@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "stop", "--wait", "--mode=immediate")


@contextmanager
def database(server: str) -> Iterator[str]:
    """The URL of an empty database. It is dropped afterwards, or its vacuum would slow the next trial."""
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute("CREATE DATABASE trial")
        try:
            yield f"{server}/trial"
        finally:
            connection.execute("DROP DATABASE trial WITH (FORCE)")


def describe(folder: Path, server: str | None) -> dict[str, str]:
    listing = subprocess.check_output(["lscpu"], text=True, env=os.environ | {"LC_ALL": "C"})
    model = " and ".join(re.findall(r"^\s*Model name:\s*(.*)", listing, re.M))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    disk = subprocess.check_output(["df", "--output=fstype", folder], text=True).split()[-1]
    versions = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}"]
    if server:
        with psycopg.connect(f"{server}/postgres") as connection:
            versions.append(f"PostgreSQL {connection.info.parameter_status('server_version').split()[0]}")
    cores = len(os.sched_getaffinity(0))
    return {
        "Hardware": f"{cores} cores of {model}, {memory:.0f} GiB, {platform.machine()}",
        "Disk": f"{disk}, on which a SQLite commit takes {_sync_times(folder)[0]:.2f} ms at best",
        "Versions": ", ".join([*versions, *(f"{name} {version(name)}" for name in PACKAGES.split())]),
    }
