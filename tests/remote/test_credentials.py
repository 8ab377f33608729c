import logging
import traceback

import pytest
from support.flows import nothing
from support.servers import PASSWORD

from jobflow import ConfigError, Engine, Job, RetryPolicy
from jobflow.conditions import FileAvailable
from jobflow.pollers import Destination, Folder, Immediately

URL = f"ftp://scanner:{PASSWORD}@127.0.0.1/inbox"
OPTIONS = {"password": PASSWORD}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def told(error):
    """All that an error says, with the errors behind it even where a traceback would hide them."""
    return "" if error is None else repr(error) + str(error) + told(error.__cause__) + told(error.__context__)


async def test_no_credential_reaches_the_store_a_log_an_error_or_a_repr(server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    options, shown = OPTIONS | server.storage_options, []
    if server.url.startswith("s3"):
        options = server.storage_options

    def read(item):
        shown.extend([repr(item), repr(item.file)])
        server.stop()
        try:
            item.file.read_bytes()
        except OSError as error:
            shown.append(told(error) + traceback.format_exc())
            server.start()
            raise

    server.put("a", b"content")
    failed = Destination(f"{server.url}/failed", storage_options=options)
    flag = FileAvailable(server.url, "*.go", storage_options=options)
    folder = Folder(server.url, "a", ready=Immediately(), failed=failed, storage_options=options)
    jobs = [Job("read", read, poller=folder, retry=RetryPolicy(retries=0)), Job("wait", nothing, start=flag)]
    async with Engine(jobs, store=tmp_path / "jobflow.db") as engine:
        await engine.submit("wait", 1)
        while not await engine.items(state="failed"):
            await engine.drain(retries=True)
        await engine.drain()
        server.stop()
        values = [
            await engine.drain(),
            await engine.status(),
            await engine.explain("wait"),
            *await engine.items(),
        ]
    values += [failed, flag, ~flag, folder, folder.view, *jobs, engine]
    shown += [*map(repr, values), *map(str, values), caplog.text]
    shown += [
        data.decode("latin-1")
        for data in (*server.files().values(), *(path.read_bytes() for path in tmp_path.glob("jobflow.db*")))
    ]
    assert "127.0.0.1" in caplog.text
    assert [text for text in shown if PASSWORD in text] == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: Folder([URL]),
        lambda: Folder(URL.encode()),
        lambda: Folder(URL, done=URL),
        lambda: Folder(URL, done=[URL]),
        lambda: Folder(URL, done=OPTIONS),
        lambda: Folder(URL, done=f"{URL}/.jobflow/x"),
        lambda: Folder(URL, watch=True),
        lambda: Folder(URL, filesystem=URL),
        lambda: Folder(URL, storage_options=PASSWORD),
        lambda: Folder(URL, storage_options={"pasword": PASSWORD}),
        lambda: Folder(URL, storage_options={"password": f"{PASSWORD}\n"}),
        lambda: Folder(URL.replace("ftp", "fpt")),
        lambda: Folder(URL.replace("//", "/")),
        lambda: Folder(URL.replace("@", "/x@")),
        lambda: Folder(URL.replace("/inbox", ":port/inbox")),
        lambda: Folder(f"simplecache::{URL}"),
        lambda: Folder("inbox", URL),
        lambda: Folder("inbox", done=Destination(URL, storage_options={"tls": "maybe"})),
        lambda: FileAvailable(URL, storage_options={"port": "21"}),
        lambda: FileAvailable(URL.replace("127.0.0.1", "")),
    ],
)
def test_no_refusal_of_a_setting_quotes_one(make):
    with pytest.raises(ConfigError) as refusal:
        make()
    assert PASSWORD not in told(refusal.value)
