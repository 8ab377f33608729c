"""The store's operations in PostgreSQL's own SQL. Each is one statement, unless its input is very large."""

from base64 import b64encode
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from hashlib import sha256
from itertools import count
from time import monotonic
from typing import Any

from psycopg import RawCursor

from jobflow.protocols.store import (
    SUSPECT_CRASHES,
    Claim,
    Exchange,
    Lease,
    Note,
    Record,
    Revision,
    Transition,
)
from jobflow.stores.hosts import numbered
from jobflow.stores.phases import READY, SUSPECT
from jobflow.stores.postgres.batches import (
    ADDED,
    batches,
    is_oversized,
    size_of,
    stored,
    to_insert,
    to_rounds,
    weight_of,
)
from jobflow.stores.postgres.connection import SCAN_TIMEOUT, Connection
from jobflow.stores.reading import COLUMNS, INDEXES, compact_json
from jobflow.stores.session import (
    LATER_NOTE,
    SqlSession,
    in_order,
    refused_ids,
)

#: The longest that a busy engine puts off telling the others of its exchanges.
NOTIFY_INTERVAL = 0.05

_ADD = f"SELECT {ADDED} FROM jobflow_add(?::jsonb, ?)"
# The condition has nothing of the function's rows in it, so it is tested first and the call may be skipped.
_ADD_AS_OF = f"{_ADD} WHERE ({LATER_NOTE}) IS NULL"
_EXCHANGE = f"SELECT {COLUMNS} FROM jobflow_exchange(?::jsonb, ?::jsonb, ?, ?, ?)"
_LEASES = "SELECT station, expires - now, now - renewed FROM jobflow_leases, jobflow_clock() AS now"


class Throttle:
    """Spaces out the notifications of exchanges, since commits that notify take turns over the whole server.

    Only while a watcher runs, because it is the watcher that sends the one that is owed.
    """

    def __init__(self) -> None:
        self.watchers: set[object] = set()
        self.owed = False
        self._quiet_until = 0.0

    def allows(self) -> bool:
        return not self.watchers or monotonic() >= self._quiet_until

    def sent(self) -> None:
        self._quiet_until = monotonic() + NOTIFY_INTERVAL


@lru_cache(maxsize=256)
def _numbered(sql: str) -> bytes:
    return numbered(sql).encode()


class PostgresSession(SqlSession):
    """One connection to PostgreSQL, in autocommit."""

    AS_TEXT = "({})::text"
    LIST = "json_array_elements_text(?::json)"

    def __init__(self, connection: Connection, throttle: Throttle) -> None:
        self.connection = connection
        self.obsoleted = 0  # row versions that have become garbage, until the pool collects the count
        self._throttle = throttle
        self._cursor = RawCursor(connection)

    def close(self) -> None:
        self.connection.close()

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self._cursor.execute(_numbered(sql), parameters, binary=True).fetchall()

    def execute(self, sql: str, *parameters: object) -> int:
        return self._cursor.execute(_numbered(sql), parameters).rowcount

    def run_script(self, script: str) -> None:
        with self.scanning():
            self.connection.execute(script.encode(), prepare=False)

    def tables(self) -> Collection[str]:
        sql = """
            SELECT relname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
            WHERE nspname = (parse_ident(current_setting('search_path')))[1]
            AND relkind IN ('r', 'p', 'v', 'm')
        """
        return {name for (name,) in self.rows(sql)}

    def records_by(self, index: str) -> str:
        return "jobflow_records"

    def first_of_each_group(self, index: str, conditions: str, order: str) -> str:
        # A range keeps `job` in the ordering, so that the primary key cannot serve an order by seq.
        same_job = "job BETWEEN head_job AND head_job" if order != "ended" else "job = head_job"
        order = f"job DESC, {order}" if order.endswith("DESC") else f"job, {order}"
        return f"""
            SELECT member.seq FROM heads, LATERAL (
                SELECT seq FROM jobflow_records WHERE {INDEXES[index]}
                AND phase = head_phase AND {same_job} AND {conditions}
                ORDER BY {order} LIMIT ?
            ) AS member
        """

    def among(self, column: str, query: str) -> str:
        return f"{column} = ANY (ARRAY({query}))"

    def tag_term(self, text: str) -> str:
        return b64encode(sha256(text.encode()).digest()).decode()

    @contextmanager
    def scanning(self) -> Iterator[None]:
        self.connection.patience = SCAN_TIMEOUT
        try:
            yield
        finally:
            del self.connection.patience

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        with self.connection.transaction():
            self.execute(
                "LOCK jobflow_meta, jobflow_records, jobflow_notes, jobflow_leases IN EXCLUSIVE MODE"
            )
            yield

    def load(self, table: str, columns: str, rows: Sequence[Any]) -> None:
        with self._cursor.copy(f"COPY {table} ({columns}) FROM STDIN".encode()) as copy:
            for row in rows:
                copy.write_row(row)

    def finish_loading(self) -> None:
        self.execute(
            "SELECT setval(name, greatest(nextval(name), (SELECT max(seq) FROM jobflow_records))) "
            "FROM pg_get_serial_sequence('jobflow_records', 'seq') AS name"
        )

    def add(
        self,
        records: Sequence[Record],
        now: float,
        reuse_keys_before: float | None = None,
        as_of: Revision | None = None,
    ) -> list[Record]:
        result: list[Record] = []
        parts = batches(records, size_of)
        with self._as_one(parts):
            for part in parts:
                arguments = compact_json(to_insert(part, now)), reuse_keys_before
                if as_of is None or result:
                    rows = self.rows(_ADD, *arguments)
                elif not (rows := self.rows(_ADD_AS_OF, *arguments, *as_of)):
                    break
                self.changed |= any(row[0] for row in rows)
                result += stored(part, rows)
        return result

    def update(self, records: Sequence[Record], now: float) -> Collection[str]:
        # By seq over all batches, which is the order in which everyone locks rows.
        ordered = sorted(records, key=lambda record: record.seq)
        return refused_ids(ordered, self._exchange(ordered, (), "", now, announce=True)[0])

    def commit(self, transitions: Sequence[Transition], now: float) -> list[list[Note] | None]:
        return self._exchange(transitions, (), "", now, announce=True)[0]

    def exchange(
        self, updates: Sequence[Record | Transition], claims: Sequence[Claim], station: str, now: float
    ) -> Exchange:
        announce = self._throttle.allows()
        results, claimed = self._exchange(updates, claims, station, now, announce=announce)
        if self.changed and announce:
            self._throttle.sent()
        elif self.changed:
            self._throttle.owed = True
        return Exchange(refused_ids(updates, results), in_order(claimed))

    def _exchange(
        self,
        changes: Sequence[Record | Transition],
        claims: Sequence[Claim],
        station: str,
        now: float,
        *,
        announce: bool,
    ) -> tuple[list[list[Note] | None], list[Record]]:
        """The result of each change, and the claimed records."""
        results: list[list[Note] | None] = []
        claimed: list[Record] = []
        parts = batches(changes, weight_of)
        if not parts or is_oversized(changes[-1]):
            parts.append(())
        with self._as_one(parts):
            for part in parts:
                later: Sequence[Record] = ()
                wanted = compact_json([claim._asdict() for claim in claims] if part is parts[-1] else ())
                if part and is_oversized(last := part[-1]):  # its first part keeps a parent from waking
                    part, later = [*part[:-1], last._replace(added=last.added[:1])], last.added[1:]
                rounds = compact_json(to_rounds(part, now))
                rows = self.records(_EXCHANGE, rounds, wanted, station, float(now), announce)
                claimed += [row for row in rows if row.id is not None]
                results += self._results(part, [row for row in rows if row.id is None])
                if later and results[-1] is not None:
                    self.add(later, now)
        self._wrote(len(claimed))
        return results, claimed

    def _results(
        self, changes: Sequence[Record | Transition], remarks: Sequence[Record]
    ) -> Iterator[list[Note] | None]:
        """Read the rows of `jobflow_exchange` that are not records."""
        refused = {row.seq for row in remarks}
        revisions = count(next((row.version + 1 for row in remarks if row.version is not None), 0))
        rows = 0
        for place, change in enumerate(changes):
            notes, size = [], 1
            if isinstance(change, Transition):
                notes = [Note(*note[:3], next(revisions)) for note in change.notes]
                size = bool(change.record) + len(notes) + len(change.deleted_notes)
                self.changed |= bool(change.added) and place not in refused
            if place in refused:
                yield None
            else:
                rows += size
                yield notes
        self._wrote(rows)

    def delete(self, versions: Sequence[tuple[int, int]]) -> int:
        sql = """
            DELETE FROM jobflow_records USING jsonb_array_elements(?::jsonb) AS given
            WHERE seq = ANY (ARRAY[(given->0)::bigint]) AND version = (given->1)::bigint
        """
        return self._delete(sql, sorted(versions))

    def promote(self, now: float, limit: int) -> int:
        self._wrote(len(self.rows("SELECT jobflow_notify() WHERE jobflow_pass_turns(?)", float(now))))
        sql = f"""
            UPDATE jobflow_records
            SET phase = CASE WHEN crashes < {SUSPECT_CRASHES} THEN {READY} ELSE {SUSPECT} END
            WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM jobflow_records WHERE {INDEXES["delayed"]} AND due <= ?
                ORDER BY due LIMIT ? FOR NO KEY UPDATE SKIP LOCKED
            ))
        """
        return self._change(sql, now, limit)

    def delete_notes(self, notes: Sequence[Note]) -> None:
        sql = """
            DELETE FROM jobflow_notes USING jsonb_array_elements(?::jsonb) AS given
            WHERE scope = ANY (ARRAY[given->>0]) AND name = given->>1 AND revision + 0 = (given->2)::bigint
        """
        self._delete(sql, sorted((note.scope, note.name, note.revision) for note in notes))

    def renew_lease(self, station: str, seconds: float, now: float) -> list[Lease]:
        # The outer query does not see what its own statement writes.
        sql = f"""
            WITH renewal AS (
                INSERT INTO jobflow_leases SELECT ?, now, now + ? FROM jobflow_clock() AS now
                ON CONFLICT (station) DO UPDATE SET renewed = excluded.renewed, expires = excluded.expires
            ) {_LEASES}
        """
        return list(map(Lease._make, self.rows(sql, station, float(seconds))))

    def leases(self, now: float) -> list[Lease]:
        return list(map(Lease._make, self.rows(_LEASES)))

    def _as_one(self, parts: Sequence[object]) -> AbstractContextManager[object]:
        return self.connection.transaction() if len(parts) > 1 else nullcontext()

    def _delete(self, sql: str, keys: Sequence[tuple[object, ...]]) -> int:
        parts = batches(keys, len)
        with self._as_one(parts):
            return sum(self._change(sql, compact_json(part)) for part in parts)

    def _change(self, sql: str, *parameters: object) -> int:
        """Run a statement, notify if it changed rows, and return how many."""
        [(total, _)] = self.rows(
            f"WITH changed AS ({sql} RETURNING 1) "
            "SELECT count(*), CASE WHEN count(*) > 0 THEN jobflow_notify()::text END FROM changed",
            *parameters,
        )
        self._wrote(total)
        return int(total)

    def _wrote(self, rows: int) -> None:
        self.changed |= rows > 0
        self.obsoleted += rows
