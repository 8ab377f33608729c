"""The store's operations on one connection, as far as their SQL is the same in both databases.

A query that relies on a partial index repeats the index's condition word for word, as SQLite requires.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from operator import attrgetter
from typing import Any, ClassVar

from jobflow.protocols.store import (
    Claim,
    Exchange,
    Lease,
    Note,
    Record,
    Revision,
    Survey,
    Tally,
    Transition,
    Where,
)
from jobflow.stores.phases import (
    BEHIND,
    CANCELLED,
    DELAYED,
    DONE,
    FAILED,
    READY,
    RUNNING,
    STATES,
    SUSPECT,
    phases_of,
)
from jobflow.values.data import Tag

COLUMNS = ", ".join(Record._fields)
FIRST_MUTABLE = Record._fields.index("job")
SEQ = Record._fields.index("seq")
NO_LIMIT = 2**62

#: Finds a scope's note that is later than a revision.
LATER_NOTE = """
    SELECT 1 FROM jobflow_notes WHERE scope = ? AND revision > ? AND revision > 0 ORDER BY revision LIMIT 1
"""
INDEXES = {
    "ready": f"phase <= {SUSPECT}",
    "delayed": f"phase = {DELAYED}",
    "open": f"phase < {DONE}",
    "ended": f"phase >= {FAILED}",
}

_HOLDING_UP = f"""
    place = ? AND phase + 0 < {CANCELLED} AND (
        SELECT 1 FROM jobflow_records AS later
        WHERE later.line = jobflow_records.line AND later.phase < {CANCELLED} AND later.place > 0 LIMIT 1
    ) = 1
"""

compact_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode


def as_list(values: Iterable[object]) -> str:
    """Any number of values as one parameter, for `SqlSession.LIST`."""
    return compact_json(list(values))


def in_order(claimed: Sequence[Record]) -> list[Record]:
    """Sort each job's records by priority and arrival, since RETURNING promises no order."""
    if len(claimed) < 2:
        return list(claimed)
    return [
        record
        for _, of_one_job in groupby(claimed, attrgetter("job"))
        for record in sorted(of_one_job, key=lambda record: (-record.priority, record.seq))
    ]


def parents_to_wake(records: Iterable[Record]) -> list[str]:
    """The ids of the records that these updates may have left waiting for no part."""
    ids = set()
    for record in records:
        if record.parent is not None and record.ended is not None:
            ids.add(record.parent)
        if record.waits_for == "parts":
            ids.add(record.id)
    return sorted(ids)


def refused_ids(updates: Sequence[Record | Transition], results: Sequence[object]) -> list[str]:
    """The ids of the records in the updates whose result is None."""
    refused = (update for update, result in zip(updates, results, strict=True) if result is None)
    records = (update.record if isinstance(update, Transition) else update for update in refused)
    return [record.id for record in records if record]


class SqlSession(ABC):
    """One connection. Each database supplies the writes, and the pieces of SQL in which it differs."""

    #: A table whose column `value` holds the members of a JSON array, which is its one parameter.
    LIST: ClassVar[str]

    #: Whether the current transaction has written records or notes.
    changed = False

    @abstractmethod
    def rows(self, sql: str, *parameters: object) -> list[Any]: ...

    @abstractmethod
    def execute(self, sql: str, *parameters: object) -> int:
        """Run a statement, and return how many rows it changed."""

    @abstractmethod
    def run_script(self, script: str) -> None: ...

    @abstractmethod
    def tables(self) -> Collection[str]: ...

    @abstractmethod
    def records_by(self, index: str) -> str:
        """The records table, with a hint to read it through an index."""

    @abstractmethod
    def first_of_each_group(self, index: str, conditions: str, order: str) -> str:
        """SQL for the seqs of the first `?` records that meet the conditions, for each row of `heads`."""

    @abstractmethod
    def among(self, column: str, query: str) -> str:
        """A condition that looks up each of a query's results in a column's index."""

    @abstractmethod
    def scanning(self) -> AbstractContextManager[object]:
        """A context for queries that may rightly take long."""

    @abstractmethod
    def exclusively(self) -> AbstractContextManager[object]:
        """A context for one transaction of many statements, during which nobody else writes."""

    @abstractmethod
    def load(self, table: str, columns: str, rows: Sequence[Any]) -> None:
        """Insert rows as they are."""

    @abstractmethod
    def finish_loading(self) -> None:
        """Make new seqs follow the loaded ones."""

    @abstractmethod
    def tag_term(self, text: str) -> str:
        """What `jobflow_ready_tags` holds for the text of a term."""

    @abstractmethod
    def add(
        self,
        records: Sequence[Record],
        now: float,
        reuse_keys_before: float | None = None,
        as_of: Revision | None = None,
    ) -> list[Record]: ...

    @abstractmethod
    def update(self, records: Sequence[Record], now: float) -> Collection[str]: ...

    @abstractmethod
    def commit(self, transitions: Sequence[Transition], now: float) -> list[list[Note] | None]: ...

    @abstractmethod
    def exchange(
        self, updates: Sequence[Record | Transition], claims: Sequence[Claim], station: str, now: float
    ) -> Exchange: ...

    @abstractmethod
    def delete(self, versions: Sequence[tuple[int, int]]) -> int:
        """Delete records by seq and version, and return how many."""

    @abstractmethod
    def promote(self, now: float, limit: int) -> int:
        """Give lines their turns, and make up to `limit` due records ready. Return how many of those."""

    @abstractmethod
    def delete_notes(self, notes: Sequence[Note]) -> None: ...

    @abstractmethod
    def renew_lease(self, station: str, seconds: float, now: float) -> list[Lease]: ...

    @abstractmethod
    def leases(self, now: float) -> list[Lease]: ...

    def end_lease(self, station: str) -> None:
        self.execute("DELETE FROM jobflow_leases WHERE station = ?", station)

    def store_id(self) -> str:
        return str(self.rows("SELECT id FROM jobflow_meta")[0][0])

    def records(self, sql: str, *parameters: object) -> list[Record]:
        return list(map(Record._make, self.rows(sql, *parameters)))

    def get(self, ids: Collection[str]) -> dict[str, Record]:
        sql = f"SELECT {COLUMNS} FROM jobflow_records WHERE {self._one_of('id')}"
        return {record.id: record for record in self.records(sql, as_list(ids))}

    def find(self, where: Where, limit: int | None) -> list[Record]:
        limit = NO_LIMIT if limit is None else limit
        phases = phases_of(STATES.values() if where.states is None else where.states)
        phases = [phase for phase in phases if phase in (READY, SUSPECT) or not where.ready]
        phases = [phase for phase in phases if phase != BEHIND or where.behind]
        if not phases:
            return []
        filters = {
            "origin = ?": where.origin,
            "station = ?": where.station,
            "parent = ?": where.parent,
            self._one_of("key"): None if where.keys is None else as_list(where.keys),
            "finalize_at <= ?": where.finalize_by,
            "(replace(files, ?, '') <> files)": where.files_contain,
            self._one_of("file_state"): None if where.file_states is None else as_list(where.file_states),
            "waits_for = ?": where.waits_for,
            "coalesce(entered, created) < ?": where.entered_before,
            "coalesce(entered, created) > ?": where.entered_after,
            _HOLDING_UP: 0 if where.holding_up else None,
        }
        filters = {condition: value for condition, value in filters.items() if value is not None}
        index = "keys" if where.keys is not None else "finalizing" if where.finalize_by is not None else None
        index = index if where.parent is None else "parts"
        order, beyond = (" DESC", "<") if where.newest_first else ("", ">")
        after = where.after_seq or (NO_LIMIT if where.newest_first else 0)

        if index is None and DONE not in phases:
            heads, jobs = self._heads("open", phases, None if where.job is None else [where.job])
            seqs = self.first_of_each_group(
                "open", " AND ".join([f"seq {beyond} ?", *filters]), f"seq{order}"
            )
            first = self.among("seq", f"{seqs} ORDER BY 1{order} LIMIT ?")
            sql = f"{heads} SELECT {COLUMNS} FROM jobflow_records WHERE {first} ORDER BY seq{order}"
            with self.scanning():
                return self.records(sql, *jobs, after, *filters.values(), limit, limit)

        if where.job is not None:
            filters["job = ?"] = where.job
        # Adding 0 hides a column from the planner, which would otherwise pick the wrong index.
        table = self.records_by(index) if index else "jobflow_records"
        seq = "seq" if index in (None, "parts") else "seq + 0"
        conditions = " AND ".join([f"phase + 0 IN ({_numbers(phases)})", f"{seq} {beyond} ?", *filters])
        sql = f"SELECT {COLUMNS} FROM {table} WHERE {conditions} ORDER BY {seq}{order} LIMIT ?"
        with self.scanning():
            return self.records(sql, after, *filters.values(), limit)

    def orders(self) -> dict[str, str]:
        return dict(self.rows("SELECT job, tag FROM jobflow_orders"))

    def order(self, tags: Mapping[str, str]) -> None:
        with self.scanning(), self.exclusively():
            before = self.orders()
            jobs = as_list(job for job in {*before, *tags} if before.get(job) != tags.get(job))
            self.execute("DELETE FROM jobflow_orders")
            for job, tag in tags.items():
                self.execute("INSERT INTO jobflow_orders VALUES (?, ?)", job, tag)
            # What has begun keeps its turn. The rest is delayed, and so is looked at anew by the triggers.
            sql = f"""
                UPDATE jobflow_records SET
                    line = (SELECT line FROM jobflow_lines WHERE jobflow_lines.seq = jobflow_records.seq),
                    place = CASE WHEN phase = {RUNNING} OR waits_for = 'parts' THEN 0 ELSE seq END,
                    phase = CASE WHEN phase = {BEHIND} THEN {DELAYED} ELSE phase END
                WHERE {INDEXES["open"]} AND tags <> '{{}}' AND {self._one_of("coalesce(failed_in, job)")}
            """
            self.execute(sql, jobs)
        self.changed = True

    def ahead_of(self, item_id: str) -> Record | None:
        line = f"SELECT line FROM jobflow_records WHERE id = ? AND phase + 0 = {BEHIND}"
        others = f"line = ({line}) AND phase < {CANCELLED}"
        sql = f"SELECT {COLUMNS} FROM jobflow_records WHERE {others} ORDER BY place, seq LIMIT 1"
        return next((first for first in self.records(sql, item_id) if first.id != item_id), None)

    def expired(
        self, jobs: Collection[str], states: Collection[str], before: float, limit: int
    ) -> list[tuple[int, int]]:
        """The seq and version of records to prune."""
        phases = phases_of(states)
        if not phases:
            return []
        heads, names = self._heads("ended", phases, jobs)
        conditions = f"""
            ended < ? AND finalize_at IS NULL AND (parent IS NULL OR coalesce((
                SELECT phase = {DONE} AND parent IS NULL FROM jobflow_records AS whole
                WHERE whole.id = jobflow_records.parent
            ), TRUE))
        """
        seqs = self.first_of_each_group("ended", conditions, "ended")
        sql = f"{heads} SELECT seq, version FROM jobflow_records WHERE {self.among('seq', f'{seqs} LIMIT ?')}"
        with self.scanning():
            return self.rows(sql, *names, before, limit, limit)

    def count_ready(self, job: str, tags: Mapping[str, Collection[Tag]], limit: int) -> int:
        if not tags:
            sql = (
                f"SELECT count(*) FROM (SELECT 1 FROM {self.records_by('ready')} WHERE {INDEXES['ready']} "
                f"AND phase IN ({READY}, {SUSPECT}) AND job = ? LIMIT ?) AS found"
            )
            return int(self.rows(sql, job, limit)[0][0])

        terms = [
            as_list(self.tag_term(_term(job, name, value)) for value in values)
            for name, values in tags.items()
        ]
        has_term = f"EXISTS (SELECT 1 FROM jobflow_ready_tags WHERE {self._one_of('term')} AND seq = led.seq)"
        has_others = " AND ".join([has_term] * (len(terms) - 1)) or "TRUE"
        sql = (
            f"SELECT count(*), count(*) FILTER (WHERE {has_others}) "
            f"FROM (SELECT seq FROM jobflow_ready_tags WHERE {self._one_of('term')} LIMIT ?) AS led"
        )
        # Try each tag's index in turn with a growing row limit, so the cost is that of the rarest tag.
        budget = min(max(limit, 1), 1000)
        while True:
            for position, leader in enumerate(terms):
                others = terms[:position] + terms[position + 1 :]
                [(seen, matches)] = self.rows(sql, *others, leader, budget)
                if matches >= limit or seen < budget:
                    return int(min(matches, limit))
            budget *= 8

    def survey(self, scopes: Collection[str]) -> Survey:
        heads, _ = self._heads("ready", [READY, SUSPECT], None)
        sql = f"""
            {heads}
            SELECT head_phase, head_job, (
                SELECT priority FROM {self.records_by("ready")}
                WHERE {INDEXES["ready"]} AND phase = head_phase AND job = head_job
                ORDER BY priority DESC LIMIT 1
            ), CAST(NULL AS DOUBLE PRECISION) FROM heads WHERE head_job IS NOT NULL
            UNION ALL SELECT {DELAYED}, NULL, NULL, coalesce(
                (SELECT 0 FROM jobflow_stirred_lines LIMIT 1),
                (SELECT due FROM {self.records_by("delayed")} WHERE {INDEXES["delayed"]} ORDER BY due LIMIT 1)
            )
            UNION ALL SELECT NULL, list.value, (
                SELECT revision FROM jobflow_notes WHERE scope = list.value AND revision > 0
                ORDER BY revision DESC LIMIT 1
            ), NULL FROM {self.LIST} AS list
        """
        rows = self.rows(sql, as_list(scopes))
        return Survey(
            ready={job: priority for phase, job, priority, _ in rows if phase == READY},
            suspects={job for phase, job, _, _ in rows if phase == SUSPECT},
            next_due=next(due for phase, _, _, due in rows if phase == DELAYED),
            revisions={scope: revision or 0 for phase, scope, revision, _ in rows if phase is None},
        )

    def tally(self, now: float) -> list[Tally]:
        sql = f"""
            SELECT phase, job, count(*), count(*) FILTER (WHERE due <= ?), min(due)
            FROM {self.records_by("open")} WHERE {INDEXES["open"]} GROUP BY phase, job
            UNION ALL SELECT {DONE}, job, count(*), 0, NULL
            FROM {self.records_by("ended")} WHERE {INDEXES["ended"]} AND phase = {DONE} GROUP BY job
        """
        with self.scanning():
            rows = self.rows(sql, now)
        tallies: dict[tuple[str, str], Tally] = {}
        for phase, job, total, due, oldest in rows:
            tally = tallies.get((job, STATES[phase])) or Tally(job, STATES[phase], 0, 0, None)
            if phase == BEHIND:
                tally = tally._replace(behind=total)
            elif phase <= DELAYED:
                oldest = oldest if tally.oldest_due is None else min(oldest, tally.oldest_due)
                tally = tally._replace(
                    due=tally.due + (due if phase == DELAYED else total), oldest_due=oldest
                )
            tallies[job, tally.state] = tally._replace(total=tally.total + total)
        return list(tallies.values())

    def notes(self, scope: str, names: Collection[str] | None, after: int) -> list[Note]:
        sql = "SELECT scope, name, body, revision FROM jobflow_notes WHERE scope = ? AND "
        if names is None:
            rows = self.rows(sql + "revision > ? AND revision > 0 ORDER BY revision", scope, after)
        else:
            sql += f"revision + 0 > ? AND {self._one_of('name')} ORDER BY revision + 0"
            rows = self.rows(sql, scope, after, as_list(names))
        return list(map(Note._make, rows))

    def _one_of(self, column: str) -> str:
        return self.among(column, f"SELECT value FROM {self.LIST}")

    def _heads(
        self, index: str, phases: Sequence[int], names: Collection[str] | None
    ) -> tuple[str, list[str]]:
        """SQL and parameters for the table `heads`: each phase with each named job, or with each of its own.

        It jumps through the index from one job to the next, so it costs the same for any number of records.
        """
        table = "WITH RECURSIVE heads (head_phase, head_job) AS"
        wanted = f"(VALUES {', '.join(f'({phase})' for phase in phases)}) AS wanted"
        if names is not None:
            pairs = f"SELECT column1, list.value FROM {self.LIST} AS list CROSS JOIN {wanted}"
            return f"{table} ({pairs})", [as_list(dict.fromkeys(names))]
        jobs = f"SELECT job FROM {self.records_by(index)} WHERE {INDEXES[index]}"
        return (
            f"""{table} (
                SELECT column1, ({jobs} AND phase = column1 ORDER BY job LIMIT 1) FROM {wanted}
                UNION ALL
                SELECT head_phase, ({jobs} AND phase = head_phase AND job > head_job ORDER BY job LIMIT 1)
                FROM heads WHERE head_job IS NOT NULL
            )""",
            [],
        )


def _numbers(values: Iterable[int]) -> str:
    return ", ".join(map(str, values))


def _term(job: str, name: str, value: Tag) -> str:
    """A job's tag as the migrations' triggers spell it. The quote keeps "1" apart from 1."""
    text = '"' + value if isinstance(value, str) else json.dumps(value)
    return f"{len(job)}:{job}{len(name)}:{name}{text}"
