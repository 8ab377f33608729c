"""One connection to PostgreSQL, set up so that neither end can hold the other up for long."""

from collections.abc import Generator
from time import monotonic
from typing import Any, TypeVar

import psycopg
from psycopg import errors, sql

from jobflow.stores.postgres.address import Address
from jobflow.values.errors import ConfigError

T = TypeVar("T")

#: How long the server may stay silent, in seconds.
ANSWER_TIMEOUT = 5.0
#: The same for statements whose cost grows with the store.
SCAN_TIMEOUT = 120.0

#: The errors after which the same call may succeed. The second is a server that has become a standby.
OUTAGES = (psycopg.OperationalError, errors.ReadOnlySqlTransaction, errors.IdleInTransactionSessionTimeout)

_POOLER_PROBES = 10

_SETTINGS = {
    "default_transaction_isolation": "read committed",  # a claim must see what the lock's last holder did
    "lock_timeout": "2s",
    "statement_timeout": f"{SCAN_TIMEOUT:.0f}s",
    # These free the locks of a client that was stopped or cut off in the middle of a transaction.
    "idle_in_transaction_session_timeout": "5s",
    "tcp_user_timeout": "10s",
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "3",
    "tcp_keepalives_count": "3",
    # A queue's tables change faster than the planner's statistics. Every query here has an index made for
    # it, so other plans are switched off.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "plan_cache_mode": "force_generic_plan",
    "jit": "off",
}


class Connection(psycopg.Connection[Any]):
    """Gives up on a silent server. A stalled one still answers TCP keepalives, and libpq has no limit."""

    patience = ANSWER_TIMEOUT

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._limited(gen), *args, **kwargs)

    def _limited(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        # psycopg resumes a step when the socket is ready, or with a false value ten times a second.
        heard = monotonic()
        try:
            awaited = next(steps)
            while True:
                ready = yield awaited
                if ready:
                    heard = monotonic()
                elif monotonic() - heard > self.patience:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"the server has not answered for {self.patience:g} s")
                awaited = steps.send(ready)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    def is_usable(self) -> bool:
        """Notice, without a round trip, that the server hung up while this connection was idle."""
        try:
            self.pgconn.consume_input()  # the server's last message
            self.pgconn.consume_input()  # the end of the stream
        except psycopg.OperationalError:
            return False
        return True


def _server_process(connection: Connection) -> int:
    [(pid,)] = connection.execute("SELECT pg_backend_pid()", prepare=False)
    return int(pid)


def _require_own_session(connection: Connection, address: Address) -> None:
    """A pooler does not say which mode it is in, but only in transaction mode do clients share sessions."""
    if (pid := _server_process(connection)) == connection.info.backend_pid:  # a pooler makes up its own
        return
    with Connection.connect(**address.parameters, autocommit=True) as other:
        for _ in range(_POOLER_PROBES):
            if _server_process(other) == pid or _server_process(connection) != pid:
                raise ConfigError(
                    f"{address} is a pooler in transaction mode, where jobflow's settings would reach other "
                    "clients. Connect to PostgreSQL directly, or through a pool in session mode."
                )


def connect(address: Address, sender: str) -> Connection:
    """`sender` goes out with every notification that this connection causes."""
    connection = Connection.connect(**address.parameters, autocommit=True, prepare_threshold=1)
    try:
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            raise ConfigError(f"{address} has the encoding {encoding}. Use a database that is in UTF8.")
        _require_own_session(connection, address)
        settings = {
            **_SETTINGS,
            "search_path": sql.Identifier(address.schema).as_string(connection),
            "jobflow.sender": sender,
        }
        connection.execute(
            "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS s (name, value) "
            "UNION ALL SELECT set_config('synchronous_commit', 'on', false) "
            "WHERE current_setting('synchronous_commit') = 'off'",
            [list(settings), list(settings.values())],
        )
    except BaseException:
        connection.close()
        raise
    return connection
