"""A `FileSystem` over connections that each serve one caller at a time, as in SFTP, FTP and SMB."""

import errno
import io
import math
import posixpath
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from jobflow.files.systems.failures import Guard, changed, not_a_file, os_error, same_version
from jobflow.files.systems.place import normalised
from jobflow.files.systems.streams import Download, reader
from jobflow.protocols.filesystem import Entry

T = TypeVar("T")

# Servers limit the connections of one client, and OpenSSH drops logins past ten at once.
_MOST_CALLS = 8
_MOST_IDLE = 16
#: A connection that has answered within these seconds is not tested before a change.
_FRESH = 0.05
#: The seconds for which no more connections are asked of a server that has refused one.
_FULL = 60


class ServerSession(Protocol):
    """One connection. It closes itself after any error that leaves it out of step with the server."""

    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...
    def ping(self) -> None: ...
    def list(self, folder: str) -> Sequence[Entry]: ...
    def stat(self, path: str) -> Entry | None: ...
    def download(self, path: str, offset: int) -> Download: ...
    def write(self, path: str, content: BinaryIO) -> None: ...
    def make_folder(self, folder: str) -> None: ...
    def move(self, source: str, target: str) -> None: ...
    def publish(self, source: str, target: str) -> None: ...
    def remove(self, path: str) -> None: ...
    def remove_folder(self, folder: str) -> None: ...
    def copy_metadata(self, path: str, like: Entry) -> None: ...


class PooledFileSystem:
    """Connects on demand. A file that is being read or written has a connection to itself."""

    remote = True
    renames = True

    def __init__(
        self,
        connect: Callable[[], ServerSession],
        origin: str,
        guard: Guard,
        timeout: float,
        *,
        publishes: bool = True,
    ) -> None:
        self.publishes = publishes
        self._connect = connect
        self._origin = origin
        self._guard = guard
        self._timeout = timeout
        self._turns = threading.Semaphore(_MOST_CALLS)
        self._idle: deque[ServerSession] = deque()
        self._used = weakref.WeakKeyDictionary[ServerSession, float]()  # when each last answered
        self._full_until = 0.0
        weakref.finalize(self, _close_all, self._idle)

    def __repr__(self) -> str:
        return f"<FileSystem {self._origin}>"

    def close(self) -> None:
        """Close the idle connections now, and not when this object is dropped. A later call reconnects."""
        _close_all(self._idle)

    def list(self, folder: str) -> Sequence[Entry]:
        return self._look(lambda session: session.list(normalised(folder)))

    def stat(self, path: str) -> Entry | None:
        return self._look(lambda session: session.stat(normalised(path)))

    def open(self, path: str) -> BinaryIO:
        opened = self.stat(path)
        if opened is None:
            raise os_error(errno.ENOENT, path)
        if opened.kind != "file":
            raise not_a_file(path, opened.kind)
        if not opened.size:
            return io.BytesIO()  # FTP may describe a FIFO so, and would hang on it
        resuming = False

        def start(offset: int) -> Download:
            nonlocal resuming
            if resuming and not same_version(self.stat(path), opened):
                raise changed(path)  # or the reader would get pieces of two versions
            resuming = True
            return self._download(normalised(path), offset)

        return reader(start, opened.size)

    def write(self, path: str, content: BinaryIO) -> None:
        session, _ = self._begin(self._test)
        try:
            self._guard(session.write, normalised(path), content)
        finally:
            self._give_back(session)

    def make_folder(self, folder: str) -> None:
        def make(session: ServerSession, *, is_last_try: bool = False) -> None:
            try:
                session.make_folder(normalised(folder))
            except OSError:  # SFTP and FTP have no answer for "it is there already"
                if session.closed:
                    raise
                found = session.stat(normalised(folder))
                if found and found.kind in ("folder", "link"):
                    return
                if not session.stat(posixpath.dirname(normalised(folder))):
                    raise os_error(errno.ENOENT, folder) from None
                if is_last_try:
                    raise
                make(session, is_last_try=True)  # another may just have made its parent, or removed it

        self._look(make)

    def move(self, source: str, target: str, expected: Entry | None = None) -> None:
        self._change(lambda session: session.move(normalised(source), normalised(target)))

    def publish(self, source: str, target: str) -> None:
        self._change(lambda session: session.publish(normalised(source), normalised(target)))

    def remove(self, path: str, expected: Entry | None = None) -> None:
        with suppress(FileNotFoundError):
            self._change(lambda session: session.remove(normalised(path)))

    def remove_folder(self, folder: str) -> bool:
        def remove(session: ServerSession) -> bool:
            try:
                session.remove_folder(normalised(folder))
            except OSError:  # nor for "it is not empty"
                if session.closed or not session.list(normalised(folder)):
                    raise
                return False
            return True

        with suppress(FileNotFoundError):
            return self._look(remove)
        return False

    def sync(self, paths: Collection[str]) -> None:
        """None of them can sync a folder, and `write` has synced its file where the server can."""

    def copy_metadata(self, path: str, like: Entry) -> None:
        self._look(lambda session: session.copy_metadata(normalised(path), like))

    def local_path(self, path: str) -> Path | None:
        return None

    def _download(self, path: str, offset: int) -> Download:
        session, download = self._begin(lambda session: session.download(path, offset))

        def close() -> None:
            try:
                if not session.closed:
                    self._guard(download.close)
            finally:
                self._give_back(session)

        return Download(lambda count: self._guard(download.read, count), close)

    def _look(self, call: Callable[[ServerSession], T]) -> T:
        """Make a call that does no harm if it is repeated."""
        session, result = self._begin(call)
        self._give_back(session)
        return result

    def _change(self, call: Callable[[ServerSession], None]) -> None:
        """Make a call once only: if its answer is lost, a repeat would report that the file is missing."""
        session, _ = self._begin(self._test)
        try:
            self._guard(call, session)
        finally:
            self._give_back(session)

    def _test(self, session: ServerSession) -> None:
        if time.monotonic() - self._used.get(session, -math.inf) > _FRESH:
            session.ping()

    def _begin(self, call: Callable[[ServerSession], T]) -> tuple[ServerSession, T]:
        """Get a connection and make a repeatable call on it. On success the caller must give it back."""
        if not self._turns.acquire(timeout=self._timeout):
            raise TimeoutError(f"{self._origin}: no answer in {self._timeout:g} s")
        try:
            if session := _take(self._idle):
                try:
                    return session, self._attempt(call, session)
                except OSError as error:
                    if not session.closed or error.errno == errno.EBUSY:
                        raise
                    _close_all(self._idle)  # the server restarted or dropped us, so they are dead too
                    if isinstance(error, TimeoutError):
                        raise
            session = self._another()
            return session, self._attempt(call, session)
        finally:
            self._turns.release()

    def _another(self) -> ServerSession:
        """A new connection or, if the server allows no more than we have, the next that is given back."""
        deadline = time.monotonic() + self._timeout
        while any((each := ref()) and not each.closed for ref in self._used.keyrefs()):
            if session := _take(self._idle):
                return session
            if (now := time.monotonic()) > deadline:
                raise TimeoutError(f"{self._origin}: it allows no more connections, and ours are all in use")
            if now < self._full_until:
                time.sleep(0.01)
                continue
            try:
                return self._counted(self._guard(self._connect))
            except (TimeoutError, ConnectionRefusedError):
                raise
            except OSError:  # many say so as they would refuse a password
                self._full_until = now + _FULL
        return self._counted(self._guard.connecting(self._connect))

    def _counted(self, session: ServerSession) -> ServerSession:
        self._used[session] = time.monotonic()
        return session

    def _attempt(self, call: Callable[[ServerSession], T], session: ServerSession) -> T:
        try:
            return self._guard(call, session)
        except BaseException:
            self._give_back(session)
            raise

    def _give_back(self, session: ServerSession) -> None:
        if session.closed or len(self._idle) >= _MOST_IDLE:
            session.close()
        else:
            self._idle.append(self._counted(session))


def _take(idle: deque[ServerSession]) -> ServerSession | None:
    try:
        return idle.pop()
    except IndexError:
        return None


def _close_all(idle: deque[ServerSession]) -> None:
    while session := _take(idle):
        session.close()
