"""Connections to a PostgreSQL database: pooled, renewed after an outage, and one that listens."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from secrets import token_hex
from selectors import EVENT_READ, DefaultSelector
from socket import gethostname
from threading import Lock
from time import monotonic, sleep
from typing import TypeVar

import psycopg
from psycopg import errors, sql

from jobflow.runtime.logins import LoginBackoff
from jobflow.stores.listeners import Listener
from jobflow.stores.migrations import load_migrations, migrate, pending
from jobflow.stores.postgres.address import Address, describe
from jobflow.stores.postgres.connection import ANSWER_TIMEOUT, OUTAGES, connect
from jobflow.stores.postgres.session import NOTIFY_INTERVAL, PostgresSession, Throttle
from jobflow.stores.postgres.vacuum import Vacuum
from jobflow.stores.session import SqlSession
from jobflow.values.errors import ConfigError, StoreUnavailableError

T = TypeVar("T")

logger = logging.getLogger(__name__)

_RECONNECT_DELAY = 0.5


def unavailable(address: Address, error: psycopg.Error) -> StoreUnavailableError:
    reason = " ".join((error.diag.message_primary or str(error)).split())
    return StoreUnavailableError(f"The store {address} is unavailable: {reason}")


class PostgresDatabase:
    """A pool of connections to one schema, each of which has found it up to date."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.place = str(address)
        self.name = ""
        self._sender = token_hex(8)
        self._throttle = Throttle()
        self._backoff = LoginBackoff()
        self._vacuum = Vacuum(self._new_session)
        self._idle: list[PostgresSession] = []
        self._pool_lock = Lock()
        self._process = os.getpid()
        self._generation = 0  # raised by each `close`, to tell older connections from new ones
        self._last_outage = (0.0, "")

    def read(self, work: Callable[[SqlSession], T], asked: float) -> T:
        return self.write(work, asked)

    def write(self, work: Callable[[SqlSession], T], asked: float) -> T:
        failed_at, message = self._last_outage
        if failed_at > asked:  # another call failed to connect while this one waited
            raise StoreUnavailableError(message)
        try:
            while True:
                try:
                    return self._borrow(work)
                except (errors.DeadlockDetected, errors.SerializationFailure):
                    if monotonic() > asked + ANSWER_TIMEOUT:
                        raise
        except OUTAGES as error:
            outage = unavailable(self.address, error)
            if error.sqlstate is None:  # the connection failed, and not just this statement
                self._last_outage = (monotonic(), str(outage))
        except errors.InsufficientPrivilege as error:
            raise ConfigError(
                f"The store {self.address} cannot be used: {error.diag.message_primary}. "
                "Let this user create the schema, or make them its owner."
            ) from None
        raise outage  # not chained: a failed connection's error carries the password

    def watch(self, listener: Listener) -> None:
        while listener.active:
            try:
                with closing(self._connect()) as session:
                    self._listen(session, listener)
            except (psycopg.Error, ConfigError) as error:
                logger.debug("Not listening to %s for now: %s", self.address, error)
                sleep(_RECONNECT_DELAY)

    def close(self) -> None:
        self._forget_inherited()
        with self._pool_lock:
            idle, self._idle = self._idle, []
            self._generation += 1
        for session in idle:
            session.close()

    def _borrow(self, work: Callable[[SqlSession], T]) -> T:
        self._forget_inherited()
        generation = self._generation
        session = self._idle_session() or self._connect()
        try:
            result = work(session)
        except BaseException:
            session.close()
            raise
        self._vacuum.count(session.obsoleted)
        session.obsoleted = 0
        with self._pool_lock:
            if generation == self._generation:
                self._idle.append(session)
            else:
                session.close()
        return result

    def _forget_inherited(self) -> None:
        """After a fork, the connections are the parent's to use and to close."""
        if self._process != os.getpid():
            self._process, self._idle = os.getpid(), []

    def _idle_session(self) -> PostgresSession | None:
        with suppress(IndexError):
            while not (session := self._idle.pop()).connection.is_usable():
                session.close()
            return session
        return None

    def _new_session(self) -> PostgresSession:
        if refusal := self._backoff.refusal:
            raise psycopg.OperationalError(refusal)
        try:
            connection = connect(self.address, self._sender)
        except psycopg.OperationalError as error:
            # libpq gives no code for a failed login. A password may be that of a directory's account.
            if "authentication failed" in str(error):
                error.args = (self._backoff.refused(str(error)),)
            raise
        self._backoff.accepted()
        return PostgresSession(connection, self._throttle)

    def _connect(self) -> PostgresSession:
        session = self._new_session()
        try:
            self._migrate(session)
        except BaseException:
            session.close()
            raise
        info = session.connection.info
        # Every host has a localhost, and their stores are not in the same place.
        is_local = info.host in ("localhost", "127.0.0.1", "::1") or info.host.startswith("/")
        self.name = info.dbname
        self.place = describe(
            gethostname() if is_local else info.host, info.port, info.dbname, self.address.schema
        )
        return session

    def _migrate(self, session: PostgresSession) -> None:
        scripts, schema = load_migrations(__package__), self.address.schema
        if not pending(session, scripts, str(self.address)):
            return
        with session.connection.transaction():
            session.execute("SELECT pg_advisory_xact_lock(hashtextextended('jobflow ' || ?, 0))", schema)
            # IF NOT EXISTS would need the right to create schemas, even where this one was made for us.
            if not session.rows("SELECT 1 FROM pg_namespace WHERE nspname = ?", schema):
                session.connection.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(schema)))
            migrate(session, scripts, str(self.address))

    def _listen(self, session: PostgresSession, listener: Listener) -> None:
        def hear(payloads: Iterable[str]) -> None:
            news = (payload.partition(" ") for payload in payloads)
            # This store object tells its own listeners directly.
            if jobs := {job for sender, _, job in news if sender != self._sender}:
                listener.call_soon((jobs.pop() or None) if len(jobs) == 1 else None)

        # For notifications that arrive during a statement.
        session.connection.add_notify_handler(lambda notification: hear([notification.payload]))
        [(channel,)] = session.rows("SELECT 'jobflow_' || 'jobflow_meta'::regclass::oid")
        session.execute(f"LISTEN {channel}")
        listener.call_soon()  # for whatever was written while nobody listened
        pgconn, selector = session.connection.pgconn, DefaultSelector()
        selector.register(pgconn.socket, EVENT_READ)
        self._throttle.watchers.add(listener)
        try:
            while listener.active:
                # `notifies(timeout=...)` at this pace costs 2% of a core while nothing happens.
                if selector.select(NOTIFY_INTERVAL):
                    pgconn.consume_input()
                    hear(notification.extra.decode() for notification in iter(pgconn.notifies, None))
                if self._throttle.owed:
                    self._throttle.owed = False
                    self._throttle.sent()
                    session.execute("SELECT jobflow_notify()")
        finally:
            selector.close()
            self._throttle.watchers.discard(listener)
