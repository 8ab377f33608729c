"""What every remote filesystem does when its server stops, stalls or is asked for a lot."""

import gc
import io
import logging
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from support.servers import PASSWORD, wait_until

from jobflow.files.systems import locate
from jobflow.protocols.filesystem import FileChangedError

LARGE = random.Random(0).randbytes(1 << 20) * 24  # more than socket buffers hold


def connect(server, **options):
    place = locate(server.url, storage_options=server.storage_options | options)
    return place.filesystem, place.path


def errors_of_every_call(fs, folder):
    a, b = f"{folder}/a", f"{folder}/b"
    calls = [
        (fs.list, folder),
        (fs.stat, a),
        (fs.open, a),
        (fs.move, a, b),
        (fs.remove, b),
        (fs.write, b, io.BytesIO()),
    ]
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.exception() for future in [threads.submit(*call) for call in calls]]


def test_locating_makes_no_connection(server):
    gc.collect()
    wait_until(lambda: not server.connections(), "earlier connections to close")
    fs, _ = connect(server)
    assert fs.remote
    assert server.connections() == 0


def test_an_outage_is_not_absence_and_ends_without_help(server, caplog):
    caplog.set_level(logging.DEBUG)
    server.put("a", b"a")
    fs, folder = connect(server)
    assert fs.stat(f"{folder}/a")

    server.stop()
    for error in errors_of_every_call(fs, folder):
        assert isinstance(error, OSError)
        assert not isinstance(error, FileNotFoundError)
        assert (error.__cause__, error.__context__) == (None, None)
        assert PASSWORD not in repr(error)

    server.put("new", b"new")
    server.start()
    assert sorted(entry.name for entry in fs.list(folder)) == ["a", "new"]
    assert PASSWORD not in caplog.text + repr(fs)


def test_a_restart_between_two_calls_goes_unnoticed(server):
    server.put("a", b"a")
    fs, folder = connect(server)
    (entry,) = fs.list(folder)
    server.stop()
    time.sleep(0.05)  # a connection that has only just answered is trusted
    server.start()
    fs.move(f"{folder}/a", f"{folder}/b", entry)
    assert server.files() == {"b": b"a"}


def test_every_call_on_a_stalled_server_times_out(server):
    server.put("a", b"a")
    fs, folder = connect(server, timeout=1)
    wait_until(lambda: answers(fs, folder), "a first answer")
    server.stall()
    errors = errors_of_every_call(fs, folder)
    server.resume()
    assert [type(error) for error in errors] == [TimeoutError] * len(errors)
    wait_until(lambda: answers(fs, folder), "an answer after the stall")


def answers(fs, folder):
    """On a busy machine, even a healthy server may miss so short a timeout."""
    try:
        return fs.list(folder)
    except TimeoutError:
        return False


def test_a_stall_in_the_middle_of_a_read_or_a_write_times_out(sftp_server, ftps_server):
    def stalled_transfers(server):
        class Stalling(io.BytesIO):
            def read(self, count):
                server.stall()
                return super().read(count)

        server.put("a", LARGE)
        fs, folder = connect(server, timeout=1)
        with fs.open(f"{folder}/a") as file:
            with pytest.raises(TimeoutError):
                fs.write(f"{folder}/b", Stalling(LARGE))
            with pytest.raises(TimeoutError):
                file.read()

    with ThreadPoolExecutor() as threads:
        list(threads.map(stalled_transfers, [sftp_server, ftps_server]))


def test_a_read_that_is_cut_goes_on_with_the_same_version_or_fails(server):
    server.put("a", LARGE)
    server.put("b", LARGE)
    fs, folder = connect(server)
    with fs.open(f"{folder}/a") as same, fs.open(f"{folder}/b") as replaced:
        start = same.read(10)
        server.stop()
        server.put("b", LARGE + b"!")
        server.start()
        assert start + same.read() == LARGE
        with pytest.raises(FileChangedError):
            replaced.read()


def test_a_read_holds_little_of_the_file_in_memory(server):
    server.put("a", LARGE)
    fs, folder = connect(server)
    with fs.open(f"{folder}/a") as file:
        tracemalloc.start()
        size = sum(map(len, iter(lambda: file.read(1 << 18), b"")))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert size == len(LARGE)
    assert peak < len(LARGE) / 3


def test_many_open_files_block_nothing_and_leave_no_connections(server):
    server.put("a", LARGE[: 4 << 20])
    fs, folder = connect(server)
    with ExitStack() as stack:
        files = [stack.enter_context(fs.open(f"{folder}/a")) for _ in range(18)]
        assert [file.read(9) for file in files] == [LARGE[:9]] * 18
        assert len(fs.list(folder)) == 1
    wait_until(lambda: gc.collect() >= 0 and server.connections() <= 16, "spare connections to close")
    del fs, files
    wait_until(lambda: gc.collect() >= 0 and not server.connections(), "all connections to close")


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_injected_instance_survives_a_restart_and_threads(server, wrapped):
    scheme = server.url.partition(":")[0]
    options, ours = dict(server.storage_options), {}
    options.pop("known_hosts", None)
    if scheme == "ftps":
        options, ours = {"tls": True}, options
    instance, path = fsspec.url_to_fs(
        server.url.replace("ftps:", "ftp:"), **options, skip_instance_cache=True
    )
    if wrapped:
        instance, path = DirFileSystem(path, instance, skip_instance_cache=True), ""
    place = locate(path, instance, ours)
    assert place == locate(server.url, storage_options=server.storage_options)
    assert place.filesystem.list(place.path) == []

    server.stop()
    server.put("a", b"a")
    server.start()

    with ThreadPoolExecutor(4) as threads:
        assert {entry.name for (entry,) in threads.map(place.filesystem.list, [place.path] * 8)} == {"a"}
