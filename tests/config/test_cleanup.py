import os
from datetime import UTC, datetime, timedelta

import pytest
from support.kinds import errors_of

from jobflow import Engine, Registry
from jobflow.config import make_definition
from jobflow.testing import VirtualClock

# Far from the real time, so that only the engine's clock gives these ages.
NOW = datetime(2020, 6, 1, tzinfo=UTC)


def put(folder, name, days=8):
    file = folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("12345")
    os.utime(file, ((NOW - timedelta(days=days)).timestamp(),) * 2)
    return file


def left_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()}


async def clean(folder, **config):
    async with Engine([], store=":memory:", clock=VirtualClock(NOW)) as engine:
        config = {"folder": folder, "max_age": "P7D", **config}
        await engine.define("tidy", "cleanup", config=config, retry={"retries": 0}, state="active")
        item = await engine.run_now("tidy")
        await engine.drain()
        return await engine.item(item.id)


async def test_only_old_matching_files_directly_in_the_folder_are_deleted(tmp_path):
    for name, days in {
        "old.pdf": 7.01,
        "new.pdf": 6.99,
        "future.pdf": -1,
        "a.xml": 8,
        "sub/a.pdf": 8,
    }.items():
        put(tmp_path, name, days)

    item = await clean(tmp_path, pattern="*.pdf")

    assert item.data == {"deleted": 1, "bytes": 5, "kept": 2, "failed": 0, "errors": []}
    assert left_in(tmp_path) == {"new.pdf", "future.pdf", "a.xml", "sub/a.pdf"}


async def test_a_name_is_never_taken_for_a_pattern(tmp_path):
    put(tmp_path, "scan[1].pdf")
    put(tmp_path, "[!a].pdf" if os.name == "nt" else "*.pdf")
    put(tmp_path, "scan1.pdf", days=1)
    await clean(tmp_path)
    assert left_in(tmp_path) == {"scan1.pdf"}


async def test_a_recursive_cleanup_follows_no_link_and_spares_the_queue(tmp_path):
    folder, outside = tmp_path / "bin", put(tmp_path, "outside/a.pdf")
    spared = {".jobflow/job/1/a.pdf", "sub/.jobflow/marker", "sub/.jobflow-copy"}
    for name in (*spared, "sub/deep/a.pdf"):
        put(folder, name)
    (folder / "file-link").symlink_to(outside)
    (folder / "folder-link").symlink_to(outside.parent)

    item = await clean(folder, recursive=True)

    assert item.data["deleted"] == 1
    assert left_in(folder) == {*spared, "file-link"}
    assert outside.exists()


async def test_a_queue_cannot_be_named_directly_or_through_a_link(tmp_path):
    waiting = put(tmp_path, ".jobflow/job/a.pdf")
    config = {"folder": waiting.parent, "max_age": "P7D"}
    assert (
        "unfinished work"
        in errors_of(make_definition, "cleanup", {"config": config}, Registry())["config.folder"]
    )

    (tmp_path / "link").symlink_to(waiting.parent)
    assert "unfinished work" in str((await clean(tmp_path / "link")).error)
    assert waiting.exists()


async def test_a_file_that_cannot_be_deleted_stops_no_other(tmp_path, monkeypatch):
    for name in "abc":
        put(tmp_path, name)
    unlink = os.unlink

    def refuse_b(path, **options):  # permissions would not stop a test that runs as root
        if os.path.basename(path) == "b":
            raise PermissionError("in use")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refuse_b)
    item = await clean(tmp_path)

    assert (item.data["deleted"], item.data["errors"]) == (2, ["b: PermissionError: in use"])
    assert left_in(tmp_path) == {"b"}


async def test_a_file_that_is_replaced_after_the_listing_is_kept(tmp_path, monkeypatch):
    files, unlink = {put(tmp_path, name) for name in "ab"}, os.unlink

    def replace_the_other(path, **options):
        unlink(path, **options)
        for file in files:
            if file.exists():
                file.write_text("new")

    monkeypatch.setattr(os, "unlink", replace_the_other)
    item = await clean(tmp_path)
    assert (item.data["deleted"], len(left_in(tmp_path))) == (1, 1)


async def test_a_missing_folder_is_an_error_and_not_an_empty_one(tmp_path):
    item = await clean(tmp_path / "unmounted")
    assert item.state == "failed"
    assert "does not exist" in str(item.error)


@pytest.mark.parametrize(("setting", "value"), [("max_age", 0), ("max_age", "P1M"), ("folder", "")])
def test_a_setting_that_could_delete_too_much_is_refused(setting, value):
    config = {"folder": "bin", "max_age": "PT12H", setting: value}
    assert list(errors_of(make_definition, "cleanup", {"config": config}, Registry())) == [
        f"config.{setting}"
    ]
