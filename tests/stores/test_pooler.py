"""PostgreSQL behind a real PgBouncer."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support.flows import nothing
from support.servers import Daemon, require

from jobflow import Client, ConfigError, Engine, Job, StoreUnavailableError

psycopg = pytest.importorskip("psycopg")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def pooler(postgres_server, postgres_url):
    """Its databases are named after their modes. Gives the URL of one, for psycopg and for a store."""
    require(program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin"), "pgbouncer")
    server = psycopg.conninfo.conninfo_to_dict(postgres_server.url)
    target = " ".join(f"{name}={value}" for name, value in server.items())
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)

        def command(port):
            (folder / "users").write_text('"postgres" "right"\n')
            (folder / "settings").write_text(
                f"[databases]\nsession = {target} pool_mode=session\n"
                f"transaction = {target} pool_mode=transaction\n"
                f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
                f"auth_type = md5\nauth_file = {folder}/users\n"
            )
            return [program, *(["-u", "nobody"] if os.geteuid() == 0 else []), folder / "settings"]

        daemon = Daemon(folder, command)
        daemon.start()

        def urls(mode, password="right"):
            url = f"postgresql://postgres:{password}@127.0.0.1:{daemon.port}/{mode}"
            return url, f"{url}?schema={postgres_url.rpartition('=')[2]}"

        urls.log = lambda: next(folder.glob("*log")).read_text()
        yield urls
        daemon.stop()


async def test_a_pool_in_session_mode_works(pooler):
    async with Engine([Job("work", nothing)], store=pooler("session")[1]) as engine:
        await engine.submit("work")
        assert (await engine.drain()).done == 1


async def test_one_in_transaction_mode_is_refused_before_anything_is_set(pooler):
    url, store = pooler("transaction")
    with psycopg.connect(url, autocommit=True, application_name="host") as host:
        before = host.execute("SHOW ALL").fetchall()
        with pytest.raises(ConfigError, match="transaction mode"):
            await Engine([], store=store).drain()
        assert host.execute("SHOW ALL").fetchall() == before


async def test_a_refused_login_is_not_repeated(pooler):
    with pytest.raises(StoreUnavailableError, match="no account is locked"):
        await Client(pooler("session", "wrong")[1], patience=1).submit("work")
    assert pooler.log().count("login attempt") == 1
