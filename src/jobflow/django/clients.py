"""The project's client and engines."""

import threading
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from django.db import connections

from jobflow import blocking
from jobflow.blocking.facade import Method
from jobflow.client.client import Client as AsyncClient
from jobflow.django.attempts import SharedThread, for_any_thread, fresh_connections, own_thread_for_queries
from jobflow.django.database import make_store
from jobflow.django.settings import Settings, tests
from jobflow.model.item import Item
from jobflow.model.job import Job
from jobflow.values.errors import StateError

P = ParamSpec("P")
T = TypeVar("T")

_READING = "item items count wait status explain"
#: On SQLite, these would wait in vain for the write lock that the caller's own transaction holds.
_WRITING = """
    release retry cancel move retry_all cancel_all move_all erase claim extend_claim unclaim
    run_now signal adopt set_state define remove unlock
"""


def _in_the_transaction(method: Method[P, T]) -> Method[P, T]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        kwargs["connection"] = kwargs.get("connection") or connections[Settings.read().DATABASE]
        return method(self, *args, **kwargs)

    return call


def _outside_transactions(
    method: Method[P, T], *, on: Collection[str] = ("sqlite", "postgresql")
) -> Method[P, T]:
    """For a call that needs connections of its own, and cannot work in a `TestCase` or, `on` some databases,
    inside `atomic()`.
    """

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        connection = connections[Settings.read().DATABASE]
        is_in_test_case = any(getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)
        if is_in_test_case or (connection.in_atomic_block and connection.vendor in on):
            raise StateError(
                f"{method.__name__}() cannot work inside atomic(), since it uses other connections. Call it "
                "afterwards, as with transaction.on_commit. In tests, use TransactionTestCase."
            )
        return method(self, *args, **kwargs)

    return call


class Client(blocking.Client):
    """A `jobflow.blocking.Client` whose `submit` and `submit_many` write through Django's connection.

    They refuse a job that is neither in the settings nor in the store.

    Its other calls use connections of its own. They see only what is committed, and take effect at once.
    """

    submit = _in_the_transaction(blocking.Client.submit)
    submit_many = _in_the_transaction(blocking.Client.submit_many)

    def _wrap(self, target: AsyncClient, working: Callable[[], bool]) -> None:
        target._owns_store = True  # so that it is closed at a stop, and before a fork
        target._accepts_new_jobs &= not target._session.homes.jobs
        super()._wrap(target, working)


for _names, _vendors in ((_WRITING, ["sqlite"]), (_READING, [])):
    for _name in _names.split():
        setattr(Client, _name, _outside_transactions(getattr(blocking.Client, _name), on=_vendors))


class Engine(Client, blocking.Engine):
    """A `jobflow.blocking.Engine` that submits as the project's client does."""

    start = _outside_transactions(blocking.Engine.start)
    drain = _outside_transactions(blocking.Engine.drain)


_lock = threading.RLock()
_clients: dict[object, Client] = {}


def _settings() -> Settings:
    settings = Settings.read()
    # This raises in a test that may not use the database, where the alias still leads to the real one.
    connections[settings.DATABASE].cursor().close()
    return settings


def get_client() -> Client:
    """This process's client, for views, signals and handlers. Any thread may use it."""
    settings = _settings()
    database = connections[settings.DATABASE].settings_dict["NAME"]
    with _lock:
        if database not in _clients:
            _clients[database] = Client(
                make_store(settings),
                files=settings.FILES,
                jobs=settings.jobs(),
                kinds=settings.ENGINE.get("kinds"),
            )
        return _clients[database]


def close_client() -> None:
    """The next `get_client` reads the settings anew."""
    with _lock:
        while _clients:
            _clients.popitem()[1].stop()


def get_engine(**options: Any) -> Engine:
    """A new `jobflow.blocking.Engine` with the project's jobs and store, as the worker command runs it.

    `options` are those of `Engine`, and override the ones in `JOBFLOW["ENGINE"]`. During tests it polls only
    if they have `poll`, since it would take real files and mail into the test database.
    """
    settings = _settings()
    entries = [for_any_thread(entry) for entry in settings.jobs()]
    options = {"files": settings.FILES} | settings.ENGINE | ({"poll": []} if tests.files else {}) | options
    options["thread_context"] = partial(fresh_connections, options.get("thread_context") or nullcontext)
    options["middleware"] = [own_thread_for_queries, *options.get("middleware", ())]
    options["subscribers"] = [SharedThread(), *options.get("subscribers", ())]
    return Engine(entries, store=make_store(settings), **options)


def submit(job: Job | str, data: Any = None, **options: Any) -> Item:
    """As `Client.submit`. Inside `atomic()`, the item exists only if that commits."""
    return get_client().submit(job, data, **options)
