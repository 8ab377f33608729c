"""Fixtures and small helpers for tests that run engines."""

import os
from pathlib import Path

import anyio
import pytest

from jobflow import Fail
from jobflow.testing import VirtualClock

#: For a name that is not text. On Windows every name is.
ODD_BYTE = "\xff" if os.name == "nt" else os.fsdecode(b"\xff")


@pytest.fixture
def clock():
    return VirtualClock()


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """Where a store lives, so that several engines and clients can open it."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "jobflow.db")


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def drop(folder, name, content=None, mtime=None):
    """By default with content that is whole under that name."""
    path = Path(folder, name)
    if content is None:
        content = b"<content/>" if path.suffix.lower() in (".xml", ".pdf", ".tif") else b"content"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    if mtime is not None:
        os.utime(path, (mtime, mtime))
    return path


def files_in(folder):
    """The content of every plain file below a folder, by relative path."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def fails_once(item):
    if item.file.name == "a" and not item.history:
        raise Fail("once")


def filed_in(folder):
    """`files_in`, without the markers that `done` and `failed` get outside the watched folder."""
    return {name: data for name, data in files_in(folder).items() if not name.endswith(".jobflow/folder-id")}


def queued(inbox):
    """What is in a hot folder's queue, apart from its marker."""
    return {name: content for name, content in files_in(inbox / ".jobflow").items() if name != "folder-id"}


async def eventually(check, seconds=30):
    """Wait in real time for something that real threads or processes bring about."""
    with anyio.fail_after(seconds):
        while not (result := await check()):
            await anyio.sleep(0.02)
    return result


async def states(client, job=None):
    return [item.state for item in await client.items(job)]


async def problems(client):
    return "\n".join(problem.message for problem in (await client.status()).problems)


def nothing():
    pass


async def forever():
    await anyio.sleep_forever()
