"""The processes, the disk and the store, and ways to make each of them fail."""

import ctypes
import gc
import logging
import os
import random
import resource
import signal
import sqlite3
import subprocess
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import anyio


class Processes:
    """Forks of this process, which has imported all they need and must have no threads."""

    def __init__(self, log):
        self._log = log
        self.alive = set()

    def start(self, function, *args):
        parent = os.getpid()
        if pid := os.fork():
            self.alive.add(pid)
            return pid
        try:
            gc.freeze()  # or a collection would copy every page of the parent
            _share_one_heap()
            random.seed()
            logging.basicConfig(filename=self._log, format="%(process)d %(levelname)s %(name)s %(message)s")
            logging.getLogger("jobflow.files.intake").setLevel(logging.INFO)
            threading.Thread(target=_end_with, args=[parent], daemon=True).start()
            anyio.run(function, *args)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)
        self.alive.remove(pid)
        if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
            raise RuntimeError(f"Process {pid} had ended by itself, with status {code}.")

    def close(self):
        for pid in self.alive:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        self.alive.clear()


def _share_one_heap():
    """glibc gives threads a heap each, which keeps the most that it ever needed. That looks like a leak."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-8, 1)  # M_ARENA_MAX


def _end_with(parent):
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def usage(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {
        "memory in MB": int(status["VmRSS"].split()[0]) / 1024,
        "threads": int(status["Threads"]),
        "open files": len(os.listdir(f"/proc/{pid}/fd")),
    }


class Disk:
    """A tmpfs of its own where mounting is allowed. Elsewhere, "full" is a limit on the size of files."""

    _ROOM = "size=1g,nr_inodes=1m"

    def __init__(self, home, processes):
        self._home, self._processes = home, processes
        home.mkdir()
        self._mounted = self._mount("-t", "tmpfs", "-o", self._ROOM, "tmpfs")
        self.method = "ENOSPC on a tmpfs" if self._mounted else "RLIMIT_FSIZE"

    def _mount(self, *arguments):
        return not subprocess.run(["mount", *arguments, self._home], capture_output=True).returncode

    @contextmanager
    def full(self):
        if not self._mounted:
            self._limit_files(0)
            yield
            self._limit_files(resource.getrlimit(resource.RLIMIT_FSIZE)[0])
            return
        while True:  # it is refused if more has been written meanwhile
            disk = os.statvfs(self._home)
            size, inodes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_files - disk.f_ffree
            if self._mount("-o", f"remount,size={max(size, 1)},nr_inodes={inodes}"):
                break
            if not self._mount("-o", f"remount,{self._ROOM}"):
                raise RuntimeError(f"The tmpfs at {self._home} cannot be resized.")
        yield
        self._mount("-o", f"remount,{self._ROOM}")

    def _limit_files(self, size):
        for pid in self._processes.alive:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    def close(self):
        if self._mounted:
            subprocess.run(["umount", "--lazy", self._home], check=True)


class SQLite:
    outage_name = "held write locks"

    def __init__(self, home, processes):
        self.url, self._processes = str(home / "jobflow.db"), processes

    @contextmanager
    def outage(self):
        holder = self._processes.start(self._hold_lock)  # a connection must not be carried across a fork
        yield
        self._processes.kill(holder)

    async def _hold_lock(self):
        connection = sqlite3.connect(self.url, timeout=1, isolation_level=None)
        while not connection.in_transaction:
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                await anyio.sleep(0.01)
        await anyio.sleep_forever()

    def close(self):
        pass


class Postgres:
    outage_name = "server restarts"

    def __init__(self, home, processes):
        import psycopg  # noqa: F401

        import jobflow.stores.postgres.store  # noqa: F401
        from tests.support.postgres import LocalServer, installed_programs

        if (programs := installed_programs()) is None:
            raise SystemExit("There is no PostgreSQL. Install Debian's postgresql.")
        self._server, self._crash = LocalServer(programs), False
        self._server.start()
        self.url = self._server.url

    @contextmanager
    def outage(self):
        self._crash = not self._crash
        self._server.stop("immediate" if self._crash else "fast")
        yield
        self._server.start()

    def close(self):
        self._server.remove()


STORES = {"sqlite": SQLite, "postgres": Postgres}
