"""Clearing dead rows at the pace of the work.

Every claim walks past the index entries of the records claimed since the last VACUUM. Autovacuum comes at
most once a minute, by when a busy queue has left a million of them and a claim costs twenty times as much.
"""

import logging
from collections.abc import Callable
from contextlib import closing
from math import inf
from threading import Lock, Thread
from time import monotonic

import psycopg

from jobflow.stores.postgres.session import PostgresSession
from jobflow.values.errors import ConfigError

logger = logging.getLogger(__name__)

DEAD_ROWS = 20_000
#: The rest after a VACUUM, as a multiple of the time that it took, which grows with the table.
_REST = 5
_TABLES = "jobflow_records, jobflow_ready_tags, jobflow_notes, jobflow_stirred_lines"


class Vacuum:
    """Counts the rows that a store has made dead, and clears them in a thread of its own."""

    def __init__(self, connect: Callable[[], PostgresSession]) -> None:
        self._connect = connect
        self._lock = Lock()
        self._dead_rows = 0
        self._not_before = 0.0

    def count(self, dead_rows: int) -> None:
        with self._lock:
            self._dead_rows += dead_rows
            if self._dead_rows < DEAD_ROWS or monotonic() < self._not_before:
                return
            self._dead_rows, self._not_before = 0, inf
        Thread(target=self._run, name="jobflow vacuum", daemon=True).start()

    def _run(self) -> None:
        began = monotonic()
        try:
            with closing(self._connect()) as session, session.scanning():
                session.execute(f"VACUUM (SKIP_LOCKED, PARALLEL 0) {_TABLES}")
        except (psycopg.Error, ConfigError) as error:
            logger.debug("Leaving dead rows to autovacuum: %s", error)
        finally:
            self._not_before = monotonic() + _REST * (monotonic() - began)
