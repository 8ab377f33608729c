"""Marking a folder where a rename or a link does less than on local disk."""

import errno
import os

import pytest
from support.flows import drop, files_in, nothing, states

from jobflow import Engine, Job
from jobflow.files.systems import local
from jobflow.pollers import Folder, Immediately


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def drained(tmp_path, location, **options):
    job = Job("work", nothing, poller=Folder(location, ready=Immediately(), **options))
    async with Engine([job], store=tmp_path / "jobflow.db") as engine:
        await engine.drain()
        return await states(engine)


async def test_a_folder_is_replaced_on_disk(tmp_path, inbox):
    await drained(tmp_path, inbox)
    inbox.rename(tmp_path / "old")
    drop(inbox, ".jobflow/folder-id", b"")
    drop(inbox, "a.txt")
    assert await drained(tmp_path, inbox) == ["done"]


async def test_a_folder_is_replaced_on_sftp_without_posix_rename(tmp_path, sftp_server, monkeypatch):
    monkeypatch.setattr("jobflow.files.systems.sftp_session._POSIX_RENAME", b"not offered")
    await drained(tmp_path, sftp_server.url, storage_options=sftp_server.storage_options)
    sftp_server.put(".jobflow/folder-id", b"")
    sftp_server.put("a.txt", b"a")
    assert await drained(tmp_path, sftp_server.url, storage_options=sftp_server.storage_options) == ["done"]
    assert set(sftp_server.files()) == {".jobflow/folder-id", "done/a.txt"}


async def test_a_mount_that_answers_a_link_with_eio_works(tmp_path, inbox, monkeypatch):
    def link(*args, **options):
        raise OSError(errno.EIO, "as on rclone's mount")

    monkeypatch.setattr(local, "linux_call", lambda name: None)
    monkeypatch.setattr(os, "link", link)
    drop(inbox, "done/a.txt", "earlier")
    drop(inbox, "a.txt", "later")
    assert await drained(tmp_path, inbox) == ["done"]
    assert sorted(files_in(inbox / "done").values()) == [b"earlier", b"later"]
