"""Adding, changing and deleting records."""

import re

import anyio

from jobflow.protocols.store import Claim, Record, Store, Where
from jobflow.testing.store_contract.support import (
    AWKWARD,
    LONGEST_LIST,
    NOW,
    add,
    claim,
    expect,
    fetch,
    ids,
    record,
)


def _full(name: str, shift: int) -> Record:
    """A record in which no two fields are alike, and no time is round."""
    numbers = {"priority", "attempt", "failures", "crashes"}
    times = {"created", "slot", "due", "started", "deadline", "ended", "finalize_at", "entered"}
    values: dict[str, object] = {}
    for n, field in enumerate(Record._fields[:-2], shift):
        values[field] = n if field in numbers else NOW + n / 7 if field in times else f"{field}{n}{AWKWARD}"
    return record(
        name,
        **values
        | {"id": name, "state": "failed", "tags": f'{{"shift":{shift}}}', "names": f'["{shift}.pdf"]'},
    )


class RecordContract:
    """What `add`, `update`, `delete` and `prune` must do."""

    async def test_the_identity_and_the_data_outlast_a_close(self, store: Store) -> None:
        identity = await store.open()
        [stored] = await add(store, record("1"))
        await store.close()
        await store.close()

        expect(await fetch(store, "1"), stored)
        expect(await store.open(), identity)
        expect(re.findall("[0-9a-f]{8}", identity.id), [identity.id])

    async def test_every_call_accepts_an_empty_batch(self, store: Store) -> None:
        expect(list(await store.add([], NOW)), [])
        expect(list(await store.update([], NOW)), [])
        expect([list(part) for part in await store.exchange([], [], "s", NOW)], [[], []])
        expect(dict(await store.get([])), {})
        expect(list(await store.write_notes([], NOW)), [])
        expect(await store.prune(["a"], [], NOW, 10), 0)
        expect(list(await store.commit([], NOW)), [])
        await store.delete([])
        await store.delete_notes([])

    async def test_every_field_reads_back_exactly(self, store: Store) -> None:
        given = _full(AWKWARD, 0)
        [stored] = await add(store, given)

        expect(stored, given._replace(seq=stored.seq, version=stored.version))
        expect(await fetch(store, AWKWARD), stored)

    async def test_a_whole_time_is_still_a_float(self, store: Store) -> None:
        await add(store, record("1", created=5.0, slot=6.0, due=7.0))
        [claimed] = await claim(store, Claim("a", 1))

        for each in (claimed, await fetch(store, "1")):
            expect(repr((each.created, each.slot, each.due)), "(5.0, 6.0, 7.0)")

    async def test_an_update_replaces_every_field_that_may_change_and_no_other(self, store: Store) -> None:
        [stored] = await add(store, _full("1", 0))
        change = _full("1", 100)._replace(seq=stored.seq, version=stored.version)

        expect(list(await store.update([change], NOW)), [])

        fixed = {field: getattr(stored, field) for field in Record._fields[: Record._fields.index("job")]}
        expect(await fetch(store, "1"), change._replace(**fixed, version=stored.version + 1))

    async def test_records_get_rising_seqs_in_the_order_given(self, store: Store) -> None:
        names = [str(n * 7919 % 2501) for n in range(2501)]
        stored = await store.add([record(name) for name in names], NOW)

        expect(ids(stored), names)
        expect(list(await store.find(Where())), list(stored))

    async def test_a_seq_is_never_reused(self, store: Store) -> None:
        [first] = await add(store, record("1"))
        await store.delete([first])
        [second] = await add(store, record("1"))

        expect(second.seq > first.seq, True)
        expect(list(await store.update([first], NOW)), ["1"])

    async def test_a_taken_id_or_key_gives_its_holder(self, store: Store) -> None:
        by_id, by_key = await add(store, record("1"), record("2", key="k"))

        stored = await add(store, record("1", data="9"), record("3"), record("4", key="k"), record("5"))

        expect(ids(stored), ["1", "3", "2", "5"])
        expect([stored[0], stored[2]], [by_id, by_key])
        expect(ids(await store.find(Where())), ["1", "2", "3", "5"])

    async def test_duplicates_within_one_call_count_too(self, store: Store) -> None:
        stored = await add(store, record("1", key="k"), record("2", key="k"), record("1"), record("2"))

        expect(ids(stored), ["1", "1", "1", "2"])
        expect(list(await store.find(Where())), [stored[0], stored[3]])

    async def test_a_key_belongs_to_the_origin_and_not_to_the_current_job(self, store: Store) -> None:
        await add(store, record("1", key="k", origin="a", job="b"))

        stored = await add(store, record("2", key="k", job="b"), record("3", key="k"), record("4", key="K"))

        expect(ids(stored), ["2", "1", "4"])

    async def test_only_a_holder_that_ended_well_and_early_gives_up_its_key(self, store: Store) -> None:
        states = ("done", "cancelled", "failed", "waiting", "held")
        await add(store, *(record(state, key=state, state=state) for state in states))
        again = [record(f"new {state}", key=state) for state in states]

        expect(ids(await store.add(again, NOW)), list(states))
        expect(ids(await store.add(again, NOW, reuse_keys_before=NOW)), list(states))
        stored = await store.add(again, NOW, reuse_keys_before=NOW + 1)

        expect(ids(stored), ["new done", "new cancelled", "failed", "waiting", "held"])
        expect(ids(await store.find(Where(origin="a", keys=["done"]))), ["new done"])
        expect((await fetch(store, "done")).state, "done")

    async def test_a_holder_keeps_its_key_if_the_newcomer_is_not_inserted(self, store: Store) -> None:
        [holder] = await add(store, record("1", key="k", state="done"))

        expect(list(await store.add([record("1", key="k")], NOW, reuse_keys_before=NOW + 1)), [holder])
        expect(await fetch(store, "1"), holder)

    async def test_of_racing_adds_with_one_key_all_get_the_same_holder(self, store: Store) -> None:
        holders = set()

        async def race(n: int) -> None:
            stored = await add(store, *(record(f"{n}-{key}", key=key) for key in "xyz"))
            holders.update(ids(stored))

        async with anyio.create_task_group() as tasks:
            for n in range(8):
                tasks.start_soon(race, n)

        expect(len(holders), 3)
        expect(set(ids(await store.find(Where()))), holders)

    async def test_a_stale_update_is_skipped_and_the_others_apply(self, store: Store) -> None:
        changed, deleted, current = await add(store, record("changed"), record("deleted"), record("current"))
        await store.update([changed._replace(data="1")], NOW)
        await store.delete([deleted])

        stale = await store.update([each._replace(data="2") for each in (current, deleted, changed)], NOW)

        expect(sorted(stale), ["changed", "deleted"])
        expect([each.data for each in await store.find(Where())], ["1", "2"])

    async def test_one_stale_update_among_hundreds_is_the_only_one_skipped(self, store: Store) -> None:
        stored = await add(store, *(record(str(n)) for n in range(300)))
        await store.update([stored[290]._replace(data="1")], NOW)

        stale = await store.update([each._replace(data="2") for each in stored], NOW)

        expect(list(stale), ["290"])
        found = await store.find(Where())
        expect([each.data for each in found], ["2"] * 290 + ["1"] + ["2"] * 9)
        expect([each.version for each in found], [each.version + 1 for each in stored])

    async def test_of_racing_updates_exactly_one_wins(self, store: Store) -> None:
        [stored] = await add(store, record("1"))
        winners = []

        async def race(data: str) -> None:
            if not await store.update([stored._replace(data=data)], NOW):
                winners.append(data)

        async with anyio.create_task_group() as tasks:
            for n in range(8):
                tasks.start_soon(race, str(n))

        expect(winners, [(await fetch(store, "1")).data])

    async def test_a_stale_delete_is_skipped(self, store: Store) -> None:
        changed, current = await add(store, record("changed"), record("current"))
        await store.update([changed], NOW)

        await store.delete([changed, current])

        expect(ids(await store.find(Where())), ["changed"])

    async def test_pruning_takes_only_old_finished_records_that_are_finalized(self, store: Store) -> None:
        await add(
            store,
            record("old", state="done"),
            record("recent", state="done", ended=NOW + 1),
            record("pending", state="done", finalize_at=NOW + 999),
            record("failed", state="failed"),
            record("held", state="held"),
            record("other job", state="cancelled", job="b"),
        )

        expect(await store.prune([], ["done", "cancelled"], NOW + 1, 10), 0)
        expect(await store.prune(["a", "a"], ["done", "cancelled", "held"], NOW + 1, 10), 1)
        expect(ids(await store.find(Where())), ["recent", "pending", "failed", "held", "other job"])
        many = [AWKWARD, *map(str, range(10_000)), "a", "b"]
        expect(await store.prune(many, ["failed", "cancelled"], NOW + 1, 1), 1)
        expect(await store.prune(many, ["failed", "cancelled"], NOW + 1, 10), 1)
        expect(ids(await store.find(Where())), ["recent", "pending", "held"])

    async def test_lists_of_ids_keys_and_names_may_be_very_long(self, store: Store) -> None:
        await add(store, record("7", key="8"), record("other", key="other"))
        many = [str(n) for n in range(LONGEST_LIST)]

        expect(list(await store.get(many)), ["7"])
        expect(ids(await store.find(Where(origin="a", keys=many))), ["7"])
        expect(list(await store.notes("scope", many)), [])

    async def test_a_batch_may_hold_many_large_records(self, store: Store) -> None:
        large = f'"{"x" * (2**20 - 2)}"'
        stored = await add(store, *(record(str(n), data=large) for n in range(10)))

        stale = await store.update([each._replace(history=large) for each in stored], NOW)

        expect(list(stale), [])
        expect([each.data == each.history == large for each in await store.find(Where())], [True] * 10)
