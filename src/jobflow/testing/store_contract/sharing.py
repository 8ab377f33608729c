"""Notes, watching, and one store object on several event loops."""

from collections.abc import Awaitable, Callable

import anyio
import anyio.to_thread

from jobflow.protocols.store import Claim, Note, NoteChange, Record, Revision, Store, Transition, Where
from jobflow.testing.store_contract.support import AWKWARD, NOW, STATION, add, claim, expect, ids, record

_SOON = 10


async def _write(store: Store, note: Note, *records: Record) -> Note:
    [written] = await store.write_notes([NoteChange(note, records)], NOW)
    if written is None:
        raise AssertionError(f"{note} was refused")
    return written


class SharingContract:
    """What notes and `watch` must do."""

    async def test_adding_as_of_a_revision_does_nothing_once_its_scope_has_moved_on(
        self, store: Store
    ) -> None:
        [first] = await store.write_notes([NoteChange(Note("ours", "a", ""))], NOW)
        assert first is not None
        as_of = Revision("ours", first.revision)
        await store.write_notes([NoteChange(Note("theirs", "a", ""))], NOW)
        expect(ids(await store.add([record("1")], NOW, as_of=as_of)), ["1"])

        await store.write_notes([NoteChange(Note("ours", "b", ""))], NOW)

        for count in (1, 5000):
            expect(ids(await store.add([record(f"late{n}") for n in range(count)], NOW, as_of=as_of)), [])
        expect(ids(await store.find(Where())), ["1"])

    async def test_a_note_is_written_only_over_the_revision_that_was_read(self, store: Store) -> None:
        first = await _write(store, Note(AWKWARD, AWKWARD, "1"))
        second = await _write(store, first._replace(value=AWKWARD))

        late = [first, first._replace(revision=0), second._replace(name="missing")]
        expect(list(await store.write_notes([NoteChange(note) for note in late], NOW)), [None] * 3)
        expect(second.revision > first.revision > 0, True)
        expect(list(await store.notes(AWKWARD)), [Note(AWKWARD, AWKWARD, AWKWARD, second.revision)])

    async def test_a_change_adds_its_records_only_if_it_is_accepted(self, store: Store) -> None:
        await add(store, record("holder", key="k"))
        changes = [
            NoteChange(Note("s", "slot", "1"), [record("won"), record("duplicate", key="k")]),
            NoteChange(Note("s", "slot", "2"), [record("lost")]),
            NoteChange(Note("s", "other", "3"), [record("also won")]),
        ]

        written = await store.write_notes(changes, NOW)

        expect([note and note.value for note in written], ["1", None, "3"])
        expect(ids(await store.find(Where(ready=True))), ["holder", "won", "also won"])

    async def test_notes_come_by_revision_and_can_be_followed(self, store: Store) -> None:
        a, b, c = [await _write(store, Note("s", name, "")) for name in "abc"]
        a = await _write(store, a)
        other = await _write(store, Note("t", "a", ""))

        expect(list(await store.notes("s")), [b, c, a])
        expect(list(await store.notes("s", after=b.revision)), [c, a])
        expect(list(await store.notes("s", ["a", "b", "unknown"])), [b, a])
        expect(list(await store.notes("s", ["a", "b"], after=b.revision)), [a])
        expect(list(await store.notes("s", [])), [])
        survey = await store.survey(NOW, ["s", "t", "empty"])
        expect(dict(survey.revisions), {"s": a.revision, "t": other.revision, "empty": 0})

    async def test_a_deleted_note_does_not_give_its_revision_back(self, store: Store) -> None:
        stale = await _write(store, Note("s", "lock", "1"))
        current = await _write(store, stale)

        await store.delete_notes([stale])
        expect(list(await store.notes("s")), [current])
        await store.delete_notes([current])
        expect(list(await store.notes("s")), [])
        expect((await _write(store, Note("s", "lock", "2"))).revision > current.revision, True)

    async def test_of_racing_changes_to_one_note_exactly_one_wins(self, store: Store) -> None:
        async def race(name: str) -> None:
            await store.write_notes([NoteChange(Note("s", "slot", name), [record(name)])], NOW)

        async with anyio.create_task_group() as tasks:
            for n in range(8):
                tasks.start_soon(race, str(n))

        expect(ids(await store.find(Where())), [note.value for note in await store.notes("s")])

    async def test_a_follower_misses_none_of_the_notes_written_side_by_side(self, store: Store) -> None:
        seen: list[Note] = []
        with anyio.fail_after(_SOON):
            async with anyio.create_task_group() as tasks:
                for n in range(40):
                    tasks.start_soon(_write, store, Note("s", str(n), ""))
                while len(seen) < 40:
                    seen += await store.notes("s", after=seen[-1].revision if seen else 0)

        expect(seen, list(await store.notes("s")))

    async def test_a_write_on_this_loop_calls_the_watcher_before_it_returns(self, store: Store) -> None:
        first, second, *_ = await add(store, *map(record, "123"), record("done", state="done"))
        note = await _write(store, Note("s", "old", ""))
        writes: dict[str, Callable[[], Awaitable[object]]] = {
            "add": lambda: add(store, record("new")),
            "update": lambda: store.update([first], NOW),
            "commit": lambda: store.commit([Transition(added=[record("part")])], NOW),
            "delete": lambda: store.delete([second]),
            "exchange": lambda: claim(store, Claim("a", 1), station="station-2"),
            "prune": lambda: store.prune(["a"], ["done"], NOW + 1, 9),
            "write_notes": lambda: _write(store, Note("s", "new", "")),
            "delete_notes": lambda: store.delete_notes([note]),
        }
        calls: list[None] = []
        heard = []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store.watch, STATION, lambda *_: calls.append(None))
            await anyio.wait_all_tasks_blocked()
            for name, write in writes.items():
                calls.clear()
                await write()
                heard += [name] if calls else []
            tasks.cancel_scope.cancel()
        calls.clear()
        await add(store, record("unwatched"))

        expect(heard, list(writes))
        expect(calls, [])

    async def test_a_write_on_another_event_loop_calls_the_watcher_too(self, store: Store) -> None:
        wake = anyio.Semaphore(0)
        with anyio.fail_after(_SOON):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(store.watch, STATION, lambda *_: wake.release())
                await anyio.wait_all_tasks_blocked()
                for name in "123":
                    await anyio.to_thread.run_sync(anyio.run, add, store, record(name))
                    await wake.acquire()
                tasks.cancel_scope.cancel()

        expect(ids(await store.find(Where())), ["1", "2", "3"])
