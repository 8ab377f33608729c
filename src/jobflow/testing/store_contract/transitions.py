"""Changing a record, adding others and changing notes, all or nothing."""

import anyio

from jobflow.protocols.store import Claim, Note, Store, Transition, Where
from jobflow.testing.store_contract.support import AWKWARD, NOW, STATION, add, expect, fetch, ids, record


async def _notes(store: Store, *names: str) -> list[Note]:
    [written] = await store.commit([Transition(notes=[Note("s", name, "old") for name in names])], NOW)
    return list(written or ())


async def _accepted(store: Store, *transitions: Transition) -> list[bool]:
    return [result is not None for result in await store.commit(transitions, NOW)]


class TransitionContract:
    """What `commit` must do, and `exchange` when it is given transitions."""

    async def test_a_transition_applies_all_its_parts(self, store: Store) -> None:
        [stored] = await add(store, record("1", key="k"))
        kept, doomed = await _notes(store, "kept", AWKWARD)
        added = [record("2"), record("1"), record("taken key", key="k"), record("3")]
        notes = [Note("s", "new", AWKWARD), kept._replace(value="")]

        [written] = await store.commit([Transition(stored._replace(data="7"), added, notes, [doomed])], NOW)

        expect(await fetch(store, "1"), stored._replace(data="7").as_updated())
        expect(ids(await store.find(Where(ready=True))), ["1", "2", "3"])
        expect([note[:3] for note in written or ()], [note[:3] for note in notes])
        expect(list(await store.notes("s")), list(written or ()))
        expect(list(await store.notes("s", after=doomed.revision)), list(written or ()))

    async def test_one_stale_part_refuses_the_whole_transition(self, store: Store) -> None:
        [stored] = await add(store, record("1"))
        kept, doomed, other = await _notes(store, "kept", "doomed", "other")
        whole = Transition(stored, [record("2")], [kept, Note("s", "new", "")], [doomed])
        spoiled = [
            whole._replace(record=stored.as_updated()),
            whole._replace(record=stored._replace(seq=stored.seq + 99)),
            whole._replace(notes=[*whole.notes, other._replace(revision=0)]),
            whole._replace(notes=[*whole.notes, other._replace(revision=kept.revision)]),
            whole._replace(notes=[*whole.notes, other._replace(name="missing")]),
            whole._replace(deleted_notes=[doomed, other._replace(revision=kept.revision)]),
            whole._replace(deleted_notes=[doomed, other._replace(name="missing")]),
        ]

        expect(await _accepted(store, *spoiled), [False] * len(spoiled))

        expect(list(await store.find(Where())), [stored])
        expect(list(await store.notes("s")), [kept, doomed, other])
        expect(await _accepted(store, *spoiled, whole), [False] * len(spoiled) + [True])

    async def test_an_accepted_transition_without_notes_gives_an_empty_result(self, store: Store) -> None:
        results = await store.commit([Transition(), Transition(added=[record("1")])], NOW)

        expect([None if notes is None else list(notes) for notes in results], [[], []])

    async def test_a_later_transition_sees_the_earlier_ones(self, store: Store) -> None:
        [stored] = await add(store, record("1"))
        [note] = await _notes(store, "a")

        accepted = await _accepted(
            store,
            Transition(stored._replace(data="1"), [record("first", key="k")], deleted_notes=[note]),
            Transition(stored._replace(data="2")),
            Transition(notes=[note]),
            Transition(stored.as_updated()._replace(data="3"), notes=[Note("s", "a", "again")]),
            Transition(notes=[Note("s", "a", "too late")]),
            Transition(added=[record("second", key="k")]),
        )

        expect(accepted, [True, False, False, True, False, True])
        expect([(r.id, r.data) for r in await store.find(Where())], [("1", "3"), ("first", stored.data)])
        expect([note.value for note in await store.notes("s")], ["again"])

    async def test_a_few_refusals_among_thousands_leave_the_others_applied(self, store: Store) -> None:
        stored = await add(store, *(record(str(n)) for n in range(2100)))
        await store.update([stored[7]], NOW)
        taken = await _notes(store, "2050")

        results = await store.commit(
            [Transition(r._replace(data="1"), notes=[Note("s", r.id, "")]) for r in reversed(stored)], NOW
        )

        expect([r.id for r in await store.find(Where()) if r.data != "1"], ["7", "2050"])
        expect([2099 - n for n, notes in enumerate(results) if notes is None], [2050, 7])
        expect(list(await store.notes("s")), taken + [notes[0] for notes in results if notes])

    async def test_a_transition_may_add_thousands_of_records(self, store: Store) -> None:
        won, lost = (
            Transition(added=[record(f"{name}{n}") for n in range(2500)], notes=[Note("s", "a", name)])
            for name in ("won", "lost")
        )

        expect(await _accepted(store, won, Transition(added=[record("next")]), lost), [True, True, False])

        expect(ids(await store.find(Where())), [*ids(won.added), "next"])

    async def test_of_racing_transitions_that_share_a_note_or_a_record_one_wins(self, store: Store) -> None:
        shared, *own = await add(store, *map(record, ["shared", *"012345"]))
        [lock] = await _notes(store, "lock")
        for_note = [Transition(r._replace(data="1"), deleted_notes=[lock]) for r in own]
        for_record = [Transition(shared._replace(data=r.id), notes=[Note("s", r.id, "")]) for r in own]

        async with anyio.create_task_group() as tasks:
            for pair in zip(for_note, for_record, strict=True):
                for transition in pair:
                    tasks.start_soon(store.commit, [transition], NOW)

        expect([each.data for each in (await store.get(ids(own))).values()].count("1"), 1)
        expect([note.name for note in await store.notes("s")], [(await fetch(store, "shared")).data])

    async def test_an_exchange_commits_transitions_before_it_claims(self, store: Store) -> None:
        stored = await add(store, *(record(name, state="running") for name in ("bare", "won", "lost", "old")))
        bare, won, lost, old = (each._replace(state="held") for each in stored)
        await store.renew_lease(STATION, 600, NOW)
        updates = (
            bare,
            Transition(won, [record("part")], [Note("s", "a", "won")]),
            Transition(lost, [record("no part")], [Note("s", "a", "lost")]),
            old.as_updated(),
        )

        stale, claimed = await store.exchange(updates, [Claim("a", 9)], STATION, NOW)

        expect((sorted(stale), ids(claimed)), (["lost", "old"], ["part"]))
        expect(ids(await store.find(Where(states=["held"]))), ["bare", "won"])
        expect([note.value for note in await store.notes("s")], ["won"])
