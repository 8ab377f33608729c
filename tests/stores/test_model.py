"""A state machine drives each store and a plain model side by side."""

import json
import uuid

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from jobflow import stores
from jobflow.stores import (
    SUSPECT_CRASHES,
    Claim,
    Note,
    NoteChange,
    Record,
    SQLiteStore,
    Tally,
    Transition,
    Where,
)

FINISHED = ["done", "failed", "cancelled"]
jobs = st.sampled_from("ab")
keys = st.sampled_from("kl")
times = st.integers(0, 6).map(float)
states = st.sampled_from(["waiting"] * 4 + ["running", "held", *FINISHED])
tag_values = st.sampled_from([1, True, "1"])
limits = st.integers(1, 4)


def maybe(strategy):
    return st.none() | strategy


@st.composite
def changes(draw):
    state, file_state = draw(states), draw(maybe(st.sampled_from(["queued", "filed"])))
    return {
        "job": draw(jobs),
        "state": state,
        "due": draw(times) - 2,
        "tags": json.dumps(draw(st.dictionaries(st.sampled_from("xy"), tag_values))),
        "crashes": draw(st.sampled_from([0, 1, SUSPECT_CRASHES])),
        "ended": draw(times) if state in FINISHED else None,
        "files": file_state and "{}",
        "file_state": file_state,
        "finalize_at": draw(maybe(times)),
    }


@st.composite
def records(draw):
    name, origin, priority = str(draw(st.integers(0, 40))), draw(jobs), draw(st.integers(-1, 1))
    return Record(name, origin, 0.0, priority, draw(maybe(keys)), None, None, **draw(changes()))


#: The position of a record or None, records to add, and for each note whether it is deleted and current.
plans = st.tuples(
    maybe(st.integers(0, 6)),
    st.lists(records(), max_size=2),
    st.dictionaries(keys, st.tuples(st.booleans(), st.sampled_from([True, True, True, False]))),
)


class Model:
    """The records of a store, kept in the plainest way."""

    def __init__(self):
        self.records = {}  # by id, in order of arrival
        self.ready = set()

    def put(self, record, now):
        self.records[record.id] = record
        self.ready.discard(record.id)
        if record.state == "waiting" and record.due <= now:
            self.ready.add(record.id)

    def holder(self, record, reuse_keys_before):
        if record.id in self.records:
            return self.records[record.id]
        for other in self.records.values():
            if record.key and (other.origin, other.key) == (record.origin, record.key):
                if other.state not in ("done", "cancelled") or other.ended >= (reuse_keys_before or 0):
                    return other
                self.records[other.id] = other._replace(key=None)
        return None

    def is_current(self, record):
        return record.id in self.records and self.records[record.id][-2:] == record[-2:]

    def update(self, updates, now):
        stale = [record.id for record in updates if not self.is_current(record)]
        for record in filter(self.is_current, updates):
            self.put(record._replace(key=self.records[record.id].key, version=record.version + 1), now)
        return stale

    def claim(self, claim, now):
        room = claim.limit
        if claim.concurrency:
            room = min(room, claim.concurrency - len(self.find(Where(claim.job, states=["running"]))))
        queue = self.find(Where(claim.job, ready=True))
        queue = [record for record in queue if (record.crashes >= SUSPECT_CRASHES) == claim.suspects]
        for record in sorted(queue, key=lambda record: -record.priority)[: max(room, 0)]:
            record = record._replace(state="running", attempt=record.attempt + 1, version=record.version + 1)
            record = record._replace(station="s", started=now, deadline=claim.timeout and now + claim.timeout)
            self.put(record, now)
            yield record

    def remove(self, name):
        del self.records[name]
        self.ready.discard(name)

    def find(self, where):
        return [
            record
            for record in self.records.values()
            if where.job in (None, record.job)
            and where.origin in (None, record.origin)
            and where.station in (None, record.station)
            and (where.states is None or record.state in where.states)
            and (where.keys is None or record.key in where.keys)
            and (not where.ready or record.id in self.ready)
            and (
                where.finalize_by is None
                or (record.finalize_at is not None and record.finalize_at <= where.finalize_by)
            )
            and (where.file_states is None or record.file_state in where.file_states)
            and record.seq > where.after_seq
        ]


class StoreMachine(RuleBasedStateMachine):
    """Makes each call on the store and on the model, and compares them."""

    def __init__(self, store, call):
        super().__init__()
        self.store, self.call = store, call
        self.model = Model()
        self.now = 0.0
        self.copies = []  # every version ever seen, so that stale ones are tried too
        self.notes = {}
        self.last_seq = self.last_revision = 0
        call(store.renew_lease, "s", 600, 0.0)

    def teardown(self):
        self.call(self.store.close)

    def pick(self, positions):
        picked = [self.copies[-1 - position % len(self.copies)] for position in positions if self.copies]
        return list({record.id: record for record in picked}.values())

    def revision_of(self, name):
        return self.notes[name].revision if name in self.notes else 0

    def expect_added(self, given, stored, reuse_keys_before=None):
        if holder := self.model.holder(given, reuse_keys_before):
            return holder
        assert stored.seq > self.last_seq
        self.last_seq = stored.seq
        self.model.put(given._replace(seq=stored.seq), self.now)
        return self.model.records[given.id]

    @rule(given=st.lists(records(), min_size=1, max_size=6), reuse=maybe(times))
    def add(self, given, reuse):
        stored = self.call(lambda: self.store.add(given, self.now, reuse_keys_before=reuse))
        for record, result in zip(given, stored, strict=True):
            assert result == self.expect_added(record, result, reuse)

    @rule(
        positions=st.lists(st.integers(0, 12), max_size=3),
        change=changes(),
        claims=st.lists(
            st.builds(Claim, jobs, limits, maybe(limits), maybe(limits), st.booleans()),
            max_size=2,
            unique_by=lambda claim: claim.job,
        ),
    )
    def exchange(self, positions, change, claims):
        updates = [record._replace(**change) for record in self.pick(positions)]
        stale, claimed = self.call(self.store.exchange, updates, claims, "s", self.now)
        assert sorted(stale) == sorted(self.model.update(updates, self.now))
        assert claimed == [record for claim in claims for record in self.model.claim(claim, self.now)]

    @rule(planned=st.lists(plans, max_size=4), change=changes())
    def commit(self, planned, change):
        transitions = []
        for position, added, named in planned:
            picked = [] if position is None else self.pick([position])
            notes = {False: [], True: []}
            for name, (deleted, current) in named.items():
                revision = self.revision_of(name) if current else 10**6
                notes[deleted].append(Note("s", name, str(len(transitions)), revision))
            record = picked[0]._replace(**change) if picked else None
            transitions.append(Transition(record, added, notes[False], notes[True]))

        results = self.call(self.store.commit, transitions, self.now)

        for (record, added, notes, deleted), written in zip(transitions, results, strict=True):
            current = all(note.revision == self.revision_of(note.name) for note in notes + deleted)
            assert (written is not None) == (current and (not record or self.model.is_current(record)))
            if written is None:
                continue
            self.model.update([record] if record else [], self.now)
            for each in added:
                self.expect_added(each, self.call(self.store.get, [each.id]).get(each.id))
            for note, result in zip(notes, written, strict=True):
                assert result.revision > self.last_revision
                self.last_revision = result.revision
                self.notes[note.name] = note._replace(revision=result.revision)
            for note in deleted:
                self.notes.pop(note.name, None)
        assert self.call(self.store.notes, "s") == sorted(self.notes.values(), key=lambda note: note.revision)

    @rule(positions=st.lists(st.integers(0, 12), max_size=2))
    def delete(self, positions):
        doomed = self.pick(positions)
        self.call(self.store.delete, doomed)
        for record in filter(self.model.is_current, doomed):
            self.model.remove(record.id)

    @rule(names=st.sets(jobs), wanted=st.sets(st.sampled_from(FINISHED), min_size=1), before=times)
    def prune(self, names, wanted, before):
        ended = self.model.find(Where(states=wanted))
        old = [r for r in ended if r.job in names and r.ended < before and r.finalize_at is None]
        assert self.call(self.store.prune, names, wanted, before, 999) == len(old)
        for record in old:
            self.model.remove(record.id)

    @rule()
    def let_time_pass(self):
        self.now += 1

    @rule()
    def survey(self):
        survey = self.call(self.store.survey, self.now, ["s"])
        waiting = self.model.find(Where(states=["waiting"]))
        self.model.ready = {record.id for record in waiting if record.due <= self.now}
        ready = sorted(self.model.find(Where(ready=True)), key=lambda record: record.priority)
        assert survey.ready == {r.job: r.priority for r in ready if r.crashes < SUSPECT_CRASHES}
        assert set(survey.suspects) == {r.job for r in ready if r.crashes >= SUSPECT_CRASHES}
        assert survey.next_due == min((r.due for r in waiting if r.due > self.now), default=None)
        assert survey.revisions == {"s": max((note.revision for note in self.notes.values()), default=0)}

    @rule(name=keys, current=st.booleans(), record=records())
    def write_note(self, name, current, record):
        stored = self.notes.get(name, Note("s", name, ""))
        note = stored._replace(value=record.id, revision=stored.revision + (not current))
        [written] = self.call(self.store.write_notes, [NoteChange(note, [record])], self.now)
        assert (written is not None) == current
        if current:
            assert written.revision > self.last_revision
            self.last_revision, self.notes[name] = written.revision, note._replace(revision=written.revision)
            self.expect_added(record, self.call(self.store.get, [record.id]).get(record.id))
        assert self.call(self.store.notes, "s") == sorted(self.notes.values(), key=lambda note: note.revision)

    @rule(
        fields=st.tuples(maybe(jobs), maybe(jobs), maybe(st.sets(states)), st.booleans()),
        extra=st.sampled_from(
            [
                {},
                {"station": "s"},
                {"finalize_by": 3.0},
                {"file_states": ["filed"]},
                {"origin": "a", "keys": ["k", "l"]},
            ]
        ),
        after_seq=st.integers(0, 9),
        limit=maybe(limits),
    )
    def find(self, fields, extra, after_seq, limit):
        where = Where(*fields)._replace(**extra, after_seq=after_seq)
        assert self.call(self.store.find, where, limit) == self.model.find(where)[:limit]

    @rule(
        job=jobs, tags=st.dictionaries(st.sampled_from("xy"), st.lists(tag_values, max_size=3)), limit=limits
    )
    def count_ready(self, job, tags, limit):
        matches = [
            record
            for record in self.model.find(Where(job, ready=True))
            if all(repr(json.loads(record.tags).get(name)) in map(repr, tags[name]) for name in tags)
        ]
        assert self.call(self.store.count_ready, job, tags, limit) == min(len(matches), limit)

    @invariant()
    def the_store_holds_what_the_model_does(self):
        everything = self.model.find(Where())
        assert self.call(self.store.find, Where()) == everything
        assert self.call(self.store.find, Where(ready=True)) == self.model.find(Where(ready=True))
        self.copies += [record for record in everything if record not in self.copies]

        tallies = set()
        for job, state in {(record.job, record.state) for record in everything}:
            group = self.model.find(Where(job, states=[state]))
            dues = [record.due for record in group if state == "waiting"]
            tallies.add(
                Tally(job, state, len(group), sum(due <= self.now for due in dues), min(dues, default=None))
            )
        assert set(self.call(self.store.tally, self.now)) == tallies


def run_machine(new_store, examples):
    with start_blocking_portal() as portal:
        options = settings(max_examples=examples, stateful_step_count=40)
        run_state_machine_as_test(lambda: StoreMachine(new_store(), portal.call), settings=options)


def test_sqlite_behaves_like_the_model():
    run_machine(lambda: SQLiteStore(":memory:", threads=False), examples=30)


def test_postgres_behaves_like_the_model(postgres_server):
    psycopg = pytest.importorskip("psycopg")
    schema = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:

        def new_store():
            connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
            return stores.PostgresStore(postgres_server.url, schema=schema)

        run_machine(new_store, examples=15)
        connection.execute(f"DROP SCHEMA {schema} CASCADE")
