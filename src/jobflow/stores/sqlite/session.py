"""The store's operations in SQLite's own SQL. The caller holds the transaction."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from math import nan
from typing import Any, TypeVar, cast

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
from jobflow.stores.phases import BEHIND, CANCELLED, DELAYED, DONE, FAILED, READY, RUNNING, SUSPECT, phase_of
from jobflow.stores.reading import COLUMNS, INDEXES, as_list
from jobflow.stores.session import (
    FIRST_MUTABLE,
    LATER_NOTE,
    SEQ,
    SqlSession,
    in_order,
    parents_to_wake,
    refused_ids,
)

T = TypeVar("T")

# sqlite3 lets go of the GIL at every statement, and beside a busy thread takes milliseconds to get it back.
# So records are written many to a statement, in a few fixed numbers that stay in the statement cache.
_COUNTS = (256, 32, 4, 1)
#: Up to this many changes are made one by one, which needs no undoing if one is stale.
_FEW = 8
_CHANGING = ("phase", *Record._fields[FIRST_MUTABLE:SEQ])


def _rows_of(count: int, width: int) -> str:
    return ", ".join([f"({', '.join('?' * width)})"] * count)


_INSERT = {
    count: f"INSERT INTO jobflow_records (phase, {', '.join(Record._fields[:SEQ])}) "
    f"VALUES {_rows_of(count, SEQ + 1)}"
    for count in _COUNTS
}
_UPDATE_ONE = (
    f"UPDATE jobflow_records SET version = version + 1, {', '.join(f'{name} = ?' for name in _CHANGING)} "
    "WHERE seq = ? AND version = ?"
)
_UPDATE = {
    count: "UPDATE jobflow_records SET version = version + 1, "
    f"{', '.join(f'{name} = column{number}' for number, name in enumerate(_CHANGING, 1))} "
    f"FROM (VALUES {_rows_of(count, len(_CHANGING) + 2)}) "
    f"WHERE seq = column{len(_CHANGING) + 1} AND version = column{len(_CHANGING) + 2}"
    for count in _COUNTS
}
_PUT_NOTES = {
    count: f"REPLACE INTO jobflow_notes (scope, name, body, revision) VALUES {_rows_of(count, 4)}"
    for count in _COUNTS
}
_NAMED_NOTES = """
    json_each(?) AS given CROSS JOIN jobflow_notes
    ON scope = json_extract(given.value, '$[0]') AND name = json_extract(given.value, '$[1]')
"""
_DROP_NOTES = f"DELETE FROM jobflow_notes WHERE rowid IN (SELECT jobflow_notes.rowid FROM {_NAMED_NOTES})"
# These answer in one row, since sqlite3 lets go of the GIL at every row as well.
_REVISIONS = f"""
    SELECT revision, (SELECT json_group_array(json_array(scope, name, revision)) FROM {_NAMED_NOTES})
    FROM jobflow_meta
"""
_VERSIONS = """
    SELECT json_group_array(json_array(seq, version))
    FROM json_each(?) AS given CROSS JOIN jobflow_records ON seq = given.value
"""
_RELEASE_KEY = f"""
    UPDATE jobflow_records INDEXED BY jobflow_keys SET key = NULL
    WHERE origin = ? AND key = ? AND phase IN ({CANCELLED}, {DONE}) AND ended < ?
    AND NOT EXISTS (SELECT 1 FROM jobflow_records WHERE id = ?)
"""
_HOLDER = f"""
    SELECT {COLUMNS} FROM jobflow_records WHERE id = ?
    UNION ALL SELECT {COLUMNS} FROM jobflow_records WHERE origin = ? AND key = ? LIMIT 1
"""
_COUNT_RUNNING = f"""
    SELECT count(*) FROM jobflow_records INDEXED BY jobflow_open
    WHERE {INDEXES["open"]} AND phase = {RUNNING} AND job = ?
"""
# RETURNING gives a whole REAL as an integer, unless it is part of a sum.
_TIMES = {"created", "slot", "due", "started", "deadline", "ended", "finalize_at", "entered"}
_CLAIM = f"""
    UPDATE jobflow_records SET phase = {RUNNING}, state = 'running', attempt = attempt + 1,
        version = version + 1, station = ?1, started = ?2, deadline = ?2 + ?3
    WHERE seq IN (
        SELECT seq FROM jobflow_records INDEXED BY jobflow_ready
        WHERE {INDEXES["ready"]} AND phase = ?4 AND job = ?5 ORDER BY priority DESC, seq LIMIT ?6
    ) AND EXISTS (SELECT 1 FROM jobflow_leases WHERE station = ?1 AND expires > ?2)
    RETURNING {", ".join(f"{name} + 0.0" if name in _TIMES else name for name in Record._fields)}
"""
# Without the temporary table that IN needs.
_CLAIM_ONE = _CLAIM.replace("seq IN (", "seq = (")
_WAKE_PARENTS = f"""
    UPDATE jobflow_records SET phase = {READY}, due = ?
    WHERE id IN (SELECT value FROM json_each(?)) AND phase + 0 = {DELAYED} AND waits_for = 'parts'
    AND NOT EXISTS (
        SELECT 1 FROM jobflow_records AS part INDEXED BY jobflow_open_parts WHERE parent = jobflow_records.id
        AND parent IS NOT NULL AND (phase < {FAILED} OR file_state IN ('filing', 'publishing'))
    )
"""
_PASS_TURNS = f"""
    UPDATE jobflow_records SET place = 0, phase = CASE
        WHEN phase <> {BEHIND} THEN phase WHEN due > ? THEN {DELAYED}
        WHEN crashes < {SUSPECT_CRASHES} THEN {READY} ELSE {SUSPECT} END
    WHERE place > 0 AND seq IN (
        SELECT (SELECT seq FROM jobflow_records WHERE line = stirred.line ORDER BY place, seq LIMIT 1)
        FROM jobflow_stirred_lines AS stirred
    )
"""
_PROMOTE = f"""
    UPDATE jobflow_records SET phase = CASE WHEN crashes < {SUSPECT_CRASHES} THEN {READY} ELSE {SUSPECT} END
    WHERE seq IN (
        SELECT seq FROM jobflow_records INDEXED BY jobflow_delayed
        WHERE {INDEXES["delayed"]} AND due <= ? LIMIT ?
    )
"""


def _bound(values: Iterable[object]) -> list[object]:
    """SQLite stores NaN as NULL. sqlite3 would look for an adapter for each None, and a record has many."""
    return [nan if value is None else value for value in values]


def _parts(rows: Sequence[T]) -> Iterator[Sequence[T]]:
    start = 0
    for count in _COUNTS:
        while len(rows) - start >= count:
            yield rows[start : start + count]
            start += count


class SQLiteSession(SqlSession):
    """One connection to a SQLite database."""

    AS_TEXT = "quote({})"
    LIST = "json_each(?)"

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self._cursor = connection.cursor()

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self._cursor.execute(sql, parameters).fetchall()

    def execute(self, sql: str, *parameters: object) -> int:
        return self._cursor.execute(sql, parameters).rowcount

    def insert(self, sql: str, count: int, values: Sequence[object]) -> int | None:
        """Insert `count` rows and give the last one's id. If any breaks a unique key, insert none."""
        try:
            return self._cursor.execute(sql, _bound(values)).lastrowid
        except sqlite3.IntegrityError as error:
            if error.sqlite_errorname != "SQLITE_CONSTRAINT_UNIQUE":
                raise
            return None

    def run_script(self, script: str) -> None:
        # `executescript` would commit the open transaction.
        statement = ""
        for line in script.splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                self.execute(statement)
                statement = ""
        self.execute(statement)

    def tables(self) -> Collection[str]:
        return {name for (name,) in self.rows("SELECT tbl_name FROM sqlite_master")}

    def records_by(self, index: str) -> str:
        return f"jobflow_records INDEXED BY jobflow_{index}"

    def first_of_each_group(self, index: str, conditions: str, order: str) -> str:
        return f"""
            SELECT member.seq FROM heads CROSS JOIN jobflow_records AS member WHERE member.seq IN (
                SELECT seq FROM {self.records_by(index)} WHERE {INDEXES[index]}
                AND phase = head_phase AND job = head_job AND {conditions} ORDER BY {order} LIMIT ?
            )
        """

    def among(self, column: str, query: str) -> str:
        return f"{column} IN ({query})"

    def scanning(self) -> AbstractContextManager[object]:
        return nullcontext()

    def exclusively(self) -> AbstractContextManager[object]:
        return nullcontext()  # every write already runs alone, in one transaction

    def load(self, table: str, columns: str, rows: Sequence[Any]) -> None:
        marks = ", ".join("?" * len(rows[0]))
        self._cursor.executemany(f"INSERT INTO {table} ({columns}) VALUES ({marks})", rows)

    def finish_loading(self) -> None:
        """Nothing to do: AUTOINCREMENT already continues after the highest loaded seq."""

    def tag_term(self, text: str) -> str:
        return text

    def add(
        self,
        records: Sequence[Record],
        now: float,
        reuse_keys_before: float | None = None,
        as_of: Revision | None = None,
    ) -> list[Record]:
        if as_of is not None and self.rows(LATER_NOTE, *as_of):
            return []
        stored: list[Record] = []
        for part in _parts(records):
            stored += self._insert(part, now) or [
                self._add_one(each, now, reuse_keys_before) for each in part
            ]
        return stored

    def _add_one(self, record: Record, now: float, reuse_keys_before: float | None) -> Record:
        if reuse_keys_before is not None:
            self.execute(_RELEASE_KEY, record.origin, record.key, reuse_keys_before, record.id)
        holders = self.records(_HOLDER, record.id, record.origin, record.key)
        return (holders or self._insert([record], now))[0]

    def _insert(self, records: Sequence[Record], now: float) -> list[Record]:
        """Insert all the records or, if an id or key is taken, none."""
        values: list[object] = []
        for record in records:
            values += (phase_of(record, now), *record[:SEQ])
        if (last := self.insert(_INSERT[len(records)], len(records), values)) is None:
            return []
        self.changed = True
        first = last - len(records) + 1
        return [Record._make((*record[:SEQ], seq, 0)) for seq, record in enumerate(records, first)]

    def update(self, records: Sequence[Record], now: float) -> list[str]:
        stale = self._update(records, now)
        if parents := parents_to_wake(records):
            self.execute(_WAKE_PARENTS, now, as_list(parents))
        return stale

    def _update(self, records: Sequence[Record], now: float) -> list[str]:
        rows = [(phase_of(record, now), *record[FIRST_MUTABLE:]) for record in records]
        if len(rows) > _FEW and self._update_together(rows):
            self.changed = True
            return []
        execute = self._cursor.execute
        stale = [
            record.id
            for record, row in zip(records, rows, strict=True)
            if not execute(_UPDATE_ONE, _bound(row)).rowcount
        ]
        self.changed |= len(stale) < len(records)
        return stale

    def _update_together(self, rows: Sequence[Sequence[object]]) -> bool:
        """Update all the records or, if any is stale, none."""
        self.execute("SAVEPOINT together")
        updated = sum(
            self.execute(_UPDATE[len(part)], *_bound(chain.from_iterable(part))) for part in _parts(rows)
        )
        if updated < len(rows):
            self.execute("ROLLBACK TO together")
        self.execute("RELEASE together")
        return updated == len(rows)

    def commit(self, transitions: Sequence[Transition], now: float) -> list[list[Note] | None]:
        # Nobody else writes meanwhile, so all can be decided first and then written in bulk.
        seqs = [each.record.seq for each in transitions if each.record]
        versions = dict(json.loads(self.rows(_VERSIONS, as_list(seqs))[0][0])) if seqs else {}
        names = [note[:2] for each in transitions for note in chain(each.notes, each.deleted_notes)]
        [(latest, found)] = self.rows(_REVISIONS, as_list(names))
        revisions = {(scope, name): revision for scope, name, revision in json.loads(found)}

        results: list[list[Note] | None] = []
        updates: list[Record] = []
        additions: list[Record] = []
        outcomes: dict[tuple[str, str], Note | None] = {}
        for record, added, notes, deleted in transitions:
            if (record and versions.get(record.seq) != record.version) or any(
                revisions.get(note[:2], 0) != note.revision for note in chain(notes, deleted)
            ):
                results.append(None)
                continue
            if record:
                versions[record.seq] += 1
                updates.append(record)
            additions += added
            written = [Note(*note[:3], revision) for revision, note in enumerate(notes, latest + 1)]
            latest += len(written)
            results.append(written)
            for note in written:
                revisions[note[:2]], outcomes[note[:2]] = note.revision, note
            for note in deleted:
                revisions[note[:2]], outcomes[note[:2]] = 0, None

        self.add(additions, now)  # first, so that a parent is written with its parts in place
        self.update(updates, now)
        for part in _parts([note for note in outcomes.values() if note]):
            self.execute(_PUT_NOTES[len(part)], *chain.from_iterable(part))
        if dropped := [name for name, note in outcomes.items() if not note]:
            self.execute(_DROP_NOTES, as_list(dropped))
        if any(results):
            self.execute("UPDATE jobflow_meta SET revision = ?", latest)
        self.changed |= bool(outcomes)
        return results

    def exchange(
        self, updates: Sequence[Record | Transition], claims: Sequence[Claim], station: str, now: float
    ) -> Exchange:
        if Transition in map(type, updates):
            transitions = [each if isinstance(each, Transition) else Transition(each) for each in updates]
            stale = refused_ids(transitions, self.commit(transitions, now))
        else:
            stale = self.update(cast("Sequence[Record]", updates), now)
        self._pass_turns(now)
        claimed: list[Record] = []
        for job, limit, concurrency, timeout, suspects in claims:
            if concurrency is not None:
                limit = min(limit, concurrency - self.rows(_COUNT_RUNNING, job)[0][0])
            if limit > 0:
                sql, phase = _CLAIM_ONE if limit == 1 else _CLAIM, SUSPECT if suspects else READY
                claimed += self.records(sql, station, now, timeout, phase, job, limit)
        self.changed |= bool(claimed)
        return Exchange(stale, in_order(claimed))

    def delete(self, versions: Sequence[tuple[int, int]]) -> int:
        sql = "DELETE FROM jobflow_records WHERE seq = ? AND version = ?"
        deleted = self._cursor.executemany(sql, versions).rowcount
        self.changed |= deleted > 0
        return deleted

    def _pass_turns(self, now: float) -> None:
        if self.rows("SELECT 1 FROM jobflow_stirred_lines LIMIT 1"):
            self.changed |= self.execute(_PASS_TURNS, now) > 0
            self.execute("DELETE FROM jobflow_stirred_lines")

    def promote(self, now: float, limit: int) -> int:
        self._pass_turns(now)
        promoted = self.execute(_PROMOTE, now, limit)
        self.changed |= promoted > 0
        return promoted

    def delete_notes(self, notes: Sequence[Note]) -> None:
        sql = "DELETE FROM jobflow_notes WHERE scope = ? AND name = ? AND revision = ?"
        keys = [(note.scope, note.name, note.revision) for note in notes]
        self.changed |= self._cursor.executemany(sql, keys).rowcount > 0

    def renew_lease(self, station: str, seconds: float, now: float) -> list[Lease]:
        before = self.leases(now)
        self.execute("REPLACE INTO jobflow_leases VALUES (?, ?, ?)", station, now, now + seconds)
        return before

    def leases(self, now: float) -> list[Lease]:
        rows = self.rows("SELECT station, expires - ?1, ?1 - renewed FROM jobflow_leases", now)
        return list(map(Lease._make, rows))
