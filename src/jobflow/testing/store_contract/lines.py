"""Ordered jobs."""

from typing import Any

import anyio

from jobflow.protocols.store import Claim, Note, NoteChange, Record, Revision, Store, Tally, Where
from jobflow.testing.store_contract.support import (
    AWKWARD,
    NOW,
    STATION,
    add,
    claim,
    expect,
    fetch,
    ids,
    record,
)
from jobflow.values.data import Tag, encode_tags


def _of(name: str, value: Tag = "x", **fields: Any) -> Record:
    return record(name, tags=encode_tags({AWKWARD: value}), **fields)


async def _ready(store: Store) -> list[str]:
    await store.survey(NOW)
    return ids(await store.find(Where(job="a", ready=True)))


async def _change(store: Store, name: str, **fields: Any) -> None:
    ended = NOW if fields.get("state") in ("done", "failed", "cancelled") else None
    expect(list(await store.update([(await fetch(store, name))._replace(ended=ended, **fields)], NOW)), [])


class LineContract:
    """What `order` must bring about."""

    async def test_only_the_first_of_each_value_is_ready(self, store: Store) -> None:
        await store.order({"a": AWKWARD})
        longest = "🧾" * 500
        values: list[Tag] = ["x", "x", 1, "1", True, longest, longest]
        stored = await add(store, *(_of(str(n), v, priority=n) for n, v in enumerate(values)), record("bare"))

        expect(await _ready(store), ["0", "2", "3", "4", "5", "bare"])
        expect(list(await store.find(Where())), list(stored))
        expect(ids(await store.find(Where(states=["waiting"], behind=False))), await _ready(store))
        expect(list(await store.tally(NOW)), [Tally("a", "waiting", 8, 6, NOW, behind=2)])
        expect(await store.count_ready("a", {AWKWARD: ["x"]}, 9), 1)
        expect(
            [await store.ahead_of(name) for name in ("0", "1", "bare", "?")], [None, stored[0], None, None]
        )

    async def test_the_first_keeps_its_turn_until_it_leaves_the_line(self, store: Store) -> None:
        await store.order({"a": AWKWARD})
        await add(store, *map(_of, "12345"))
        expect(ids(await claim(store, Claim("a", 9))), ["1"])
        stays: list[dict[str, object]] = [
            {"state": "waiting", "due": NOW + 9},
            {"state": "held"},
            {"state": "waiting", "job": "b", "failed_in": "a"},
            {"state": "failed", "job": "a", "failed_in": None},
        ]
        for fields in stays:
            await _change(store, "1", **fields)
            expect((await _ready(store), ids(await store.find(Where(holding_up=True)))), ([], ["1"]))

        await _change(store, "1", state="cancelled")
        expect(await _ready(store), ["2"])
        await _change(store, "2", job="b")
        expect(await _ready(store), ["3"])
        await store.delete([await fetch(store, "3")])
        expect(await _ready(store), ["4"])
        await _change(store, "4", tags="{}")
        expect((await _ready(store), ids(await store.find(Where(holding_up=True)))), (["4", "5"], []))

    async def test_records_stand_in_the_order_in_which_they_joined(self, store: Store) -> None:
        await store.order({"a": AWKWARD})
        await add(store, _of("1", job="b"), _of("2", state="cancelled"), _of("3"), _of("4", due=NOW - 1))
        await _change(store, "2", state="waiting")
        await _change(store, "1", job="a")
        await _change(store, "4", data="1")

        served, done = [], list[Record]()
        await store.renew_lease(STATION, 600, NOW)
        while claimed := (await store.exchange(done, [Claim("a", 9)], STATION, NOW)).claimed:
            served.append(ids(claimed))
            done = [each._replace(state="done", ended=NOW) for each in claimed]
        expect(served, [["3"], ["4"], ["2"], ["1"]])

    async def test_an_order_applies_to_the_records_that_are_there_and_can_be_lifted(
        self, store: Store
    ) -> None:
        await add(store, _of("1"), _of("2", state="running"), _of("3", due=NOW + 9), _of("4"))

        await store.order({"a": AWKWARD})
        expect(await _ready(store), [])
        await _change(store, "2", state="done")
        await store.order({"a": AWKWARD, "b": "other"})
        expect(await _ready(store), ["1"])
        await store.order({})
        expect(await _ready(store), ["1", "4"])

    async def test_ordering_as_of_a_revision_does_nothing_once_its_scope_has_moved_on(
        self, store: Store
    ) -> None:
        await add(store, _of("1"), _of("2"))
        as_of = Revision("ours", 0)
        await store.write_notes([NoteChange(Note("theirs", "a", ""))], NOW)
        expect(await store.order({"a": AWKWARD}, as_of=as_of), True)

        await store.write_notes([NoteChange(Note("ours", "a", ""))], NOW)

        expect(await store.order({}, as_of=as_of), False)
        expect(await store.order({"a": AWKWARD}, as_of=as_of), True)
        expect(await _ready(store), ["1"])

    async def test_a_record_that_joins_as_the_first_leaves_gets_its_turn(self, store: Store) -> None:
        await store.order({"a": AWKWARD})
        await add(store, _of("0"))
        for number in range(30):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(add, store, _of(str(number + 1)))
                tasks.start_soon(store.delete, [await fetch(store, str(number))])
                tasks.start_soon(store.survey, NOW)
            expect(await _ready(store), [str(number + 1)])

    async def test_records_are_found_by_when_they_entered_and_what_they_wait_for(self, store: Store) -> None:
        await add(store, record("1"), record("2", entered=NOW + 2, waits_for="x"), record("3", state="done"))

        for states in (None, ["waiting"]):
            expect(ids(await store.find(Where(states=states, entered_before=NOW + 1), 1)), ["1"])
            expect(ids(await store.find(Where(states=states, entered_after=NOW + 1))), ["2"])
            expect(ids(await store.find(Where(states=states, waits_for="x"))), ["2"])
            newest = await store.find(Where(states=states, newest_first=True), 1 if states else 2)
            expect(ids(newest)[-1:], ["2"])
            expect(
                ids(await store.find(Where(states=states, newest_first=True, after_seq=newest[-1].seq))),
                ["1"],
            )
