"""What must hold once the faults have stopped."""

import asyncio
import posixpath
from collections import Counter
from contextlib import suppress

from faults.ledger import is_private
from faults.operating import retry
from jobflow import NotFoundError, StateError

#: The virtual seconds in which all work must end.
PATIENCE = 300


async def await_calm(world):
    while world.is_stormy or world.senders.unsent or world.disk.dropped:
        await asyncio.sleep(3)
        if world.scheduler.now > 2 * PATIENCE:
            return world.scheduler.fail("stuck", "a sender still waits for room in the inbox")
    # Longer than any pause, but only if one is still under way.
    await asyncio.sleep(max(0, world.calm_at - world.scheduler.now))
    world.say("judge", "the faults have stopped")
    return None


async def judge(world, process):
    await await_calm(world)
    async with world.engine_for(process, 0, run=[], poll=[]) as viewer:
        await come_to_rest(world, viewer)
        if world.scenario.in_place:
            return await _check_in_place(world, viewer)
        world.ledger.check_at_rest()
        await _check_records(world, process, viewer)

        world.say("judge", "mends the handlers, and retries all that failed")
        world.handlers.mended = True
        if failed := [item for item in await viewer.items() if item.state != "done"]:
            for item in failed:
                with suppress(StateError, LookupError):  # its time is up
                    await retry(world, viewer, item)
            await come_to_rest(world, viewer)
        world.ledger.check_at_rest()
        _check_nothing_is_left_in_failed(world)
    return None


async def come_to_rest(world, viewer, *unswept):
    """Work must end by itself. Only then does a drain have the folders swept, as would happen in time."""
    deadline, swept = world.scheduler.now + PATIENCE, False
    while world.scheduler.now < deadline:
        items = await viewer.items()
        for item in items:
            with suppress(StateError, NotFoundError):  # it has moved on since, or its erasure has ended
                if item.state == "held":
                    await viewer.release(item)
                elif (item.job, item.state) == ("convert", "failed"):  # it may hold up its line
                    await viewer.retry(item)
        if left := _work_left(world, items):
            swept = False
        elif swept and all(path.startswith(unswept) for path in _private_files(world)):
            return
        elif running := [each for each in world.engines.values() if not each[0].dead]:
            process, engine = running[0]
            drain = process.create_task(engine.drain(timeout=20), context=process.context.copy())
            drained = asyncio.Event()
            drain.add_done_callback(lambda _, event=drained: event.set())
            await drained.wait()
            swept = drain.result() is not None
            continue
        await asyncio.sleep(2)
    if left:
        world.scheduler.fail(
            "stuck", f"{left} {[problem.message for problem in (await viewer.status()).problems]}"
        )


def _private_files(world):
    paths = (path for disk in world.disks for path, _ in disk.files() if is_private(path))
    return [path for path in paths if not path.endswith(("folder-id", "another store.json"))]


def _work_left(world, items):
    left, ledger = [item for item in items if item.ended_at is None], world.ledger
    for content, paths in ledger.places().items():
        if ledger.owed[content] <= 0 or content in ledger.foreign:
            continue
        if world.scenario.in_place:
            left += paths if content not in ledger.handled and not _has_failed(world, items, content) else []
        else:
            # A late engine's draft waits for the next sweep, which is checked afterwards.
            left += [
                path
                for path in paths
                if not path.startswith(world.at_rest) and "/.jobflow-draft-" not in path
            ]
    return left


def _has_failed(world, items, content):
    return any(item.state == "failed" and content in world.seen_by(item.id) for item in items)


async def _check_in_place(world, viewer):
    ended = [item for item in await viewer.items() if item.state == "done"]
    counts = Counter(item.data for item in ended)
    if twice := [content for content, count in counts.items() if count > 1]:
        world.scheduler.fail("doubled", f"two items for {twice}")
    if private := [path for path, _ in world.disk.files() if is_private(path)]:
        world.scheduler.fail("litter", f"done=None wrote {private}")


async def _check_records(world, process, viewer):
    """Each filed file is reached through a record, whose files share a stem and whose audit is sound."""
    scenario, ledger, places = world.scenario, world.ledger, world.ledger.places()
    reached = set()
    for item in await viewer.items():
        contents = set()
        for file in item.files:
            with suppress(FileNotFoundError):
                contents.add(await process.run_blocking(file.read_bytes))
        reached |= contents
        if contents & ledger.foreign:
            world.scheduler.fail("astray", f"item {item.id} leads to someone else's file")
        stems = {posixpath.splitext(path)[0] for content in contents for path in places[content]}
        stems = {stem for stem in stems if not stem.startswith("/taken")}
        if scenario.batch == "companions" and len(stems) > 1 and not ledger.allows_doubles:
            world.scheduler.fail("stems differ", sorted(stems))
    if world.store_was_lost or scenario.keep_records:
        return
    for content, paths in ledger.places().items():
        if content in ledger.owed and content not in reached | ledger.foreign:
            # After a move that failed, `keep_failed` prunes the record of a file that stays in `done`.
            kept = (
                world.archives[1:]
                if scenario.keep_failed and "correct" in scenario.habits
                else world.archives
            )
            for path in filter(lambda path, kept=kept: path.startswith(kept), paths):
                world.scheduler.fail("astray", f"no record leads to {path}")
    if not scenario.habits & {"drop again", "swap", "another store"}:
        for line in (await viewer.audit()).faults:
            # A user may take a file out of a bucket's `done` while it is being fetched back.
            paths = [path for content in world.seen_by(line.item_id) for path in places[content]]
            if not (line.kind == "missing" and any(path.startswith("/taken") for path in paths)):
                world.scheduler.fail("audit", line)


def _check_nothing_is_left_in_failed(world):
    ledger = world.ledger
    may_outlast_record = "cancel" in world.scenario.habits or ledger.allows_doubles
    if world.store_was_lost or (world.scenario.keep_records and may_outlast_record):
        return  # the record that could be retried has gone
    places = ledger.places()
    taken = {content.rstrip() for content, paths in places.items() if paths[0].startswith("/taken")}
    for content, paths in places.items():
        if taken & ledger.batches.get(content.rstrip(), set()):
            continue  # a user has taken a file of its batch out of `done`, just as that was fetched back
        if len(paths) == ledger.owed[content] and content not in ledger.foreign:
            for path in filter(lambda path: "/failed/" in path, paths):
                world.scheduler.fail("cannot be retried", f"{content!r} at {path}")
