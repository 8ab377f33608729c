"""Delivering an item's files to a folder that another system empties, and doing so once.

1. Each file, and each marker, is written into a hidden folder of this attempt's own.
2. That folder and the files' names are committed as the step's checkpoint. Any other try's is now garbage.
3. Each draft is renamed, which can happen only once. So a draft that is gone has been delivered, whatever
   the receiver has done with it since.
4. That is committed too, and the folder is removed. Until then it shows that the mount is there.
"""

import errno
import io
import logging
import os
import re
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jobflow.files.listing import make_folder_and_parents, remove_tree
from jobflow.files.names import OURS, digest, fitted, folders_of, join, parent, tagged
from jobflow.files.spool import owner_of
from jobflow.files.systems import Place
from jobflow.files.transfer import publish
from jobflow.model.builtin import Step
from jobflow.model.files import File
from jobflow.model.history import last_entry
from jobflow.model.item import Item
from jobflow.model.journal import Journal
from jobflow.protocols.store import Record, Transition
from jobflow.runtime.ids import random_hex
from jobflow.state.scopes import DELIVERIES, ERASED, MOUNTS, ItemId, KnownMount
from jobflow.values.errors import FolderUnavailableError, StateError, StoreUnavailableError

logger = logging.getLogger(__name__)

DRAFTS = f"{OURS}-delivery"
_TRY = re.compile(r"(?P<item>\w+)-(?P<version>\d+)-(?P<owner>\w+)-\w{8}")
_HALFWAY = (
    "The item's other files may have arrived under their own names. "
    "Remove the cause, or retry the item to add its id to this name"
)


class Plan(NamedTuple):
    """A delivery's checkpoint."""

    folder: str
    names: list[str]  # the draft of each is called by its place here
    marker: str | None
    is_over: bool = False
    claims: Sequence[str] = ()


class Delivery:
    """One attempt at a delivery. Apart from the async ones, its methods block."""

    def __init__(
        self, place: Place, marker: str | None, item: Item, step: Step, *, is_sole_writer: bool
    ) -> None:
        self._place = place
        self._filesystem = place.filesystem
        self._drafts = join(place.path, DRAFTS)
        self._marker = marker
        self._item = item
        self._step = step
        self._is_sole_writer = is_sole_writer

    async def run(self, named_files: Callable[[], Mapping[str, File]]) -> None:
        step = self._step
        plan = None if step.checkpoint is None else Plan(*step.checkpoint)
        if (
            plan
            and self._is_operators_retry()
            and not (plan.is_over or await step.run_sync(self._exists, plan))
        ):
            logger.info("Delivering item %s anew, since its drafts are gone", self._item.id)
            plan = None
        is_new = plan is None
        if plan is None:
            if not (files := await step.run_sync(named_files)):
                return
            await step.patiently(self._require_mount)
            owner = owner_of(await step.patiently(step.store.open))
            plan = await step.run_sync(self._write, files, owner)
            plan = await step.patiently(partial(self._named, plan))
            try:
                await step.save(plan)
            except StateError:
                await self._sweep()
                raise
        while not plan.is_over:
            plan, is_new = await step.run_sync(self._publish, plan, is_new), False
            await step.save(plan)
        with suppress(OSError):
            await step.run_sync(remove_tree, self._filesystem, join(self._drafts, plan.folder))
        with suppress(StoreUnavailableError):
            claims = await DELIVERIES.read(step.store, plan.claims)
            await step.store.delete_notes(
                [each.to_delete() for each in claims if each.value.item == self._item.id]
            )
        await self._sweep()

    async def _named(self, plan: Plan) -> Plan:
        """With names that are free. They are claimed first, since a sole writer's rename may replace."""
        store, own = self._step.store, self._item.id
        may_replace = not (self._is_sole_writer or getattr(self._filesystem, "publishes", True))
        if may_replace and any(own not in name for name in plan.names):
            return plan._replace(names=self._tagged(plan.names))
        names = [*plan.names, *self._markers(plan.names, plan.marker)]
        # One job's path may differ between hosts, and several jobs may have one path.
        places = (
            [self._place.address] if "://" in self._place.origin else [self._place.address, self._item.job]
        )
        keys = {digest(f"{place} {name}".casefold()) for place in places for name in names}
        notes = await DELIVERIES.read_each(store, keys)
        rivals = await store.get({note.value.item for note in notes.values()} - {"", own})
        if not any(rival.state == "running" or _plans(rival) for rival in rivals.values()):
            claim = Transition(notes=[note.replaced_by(ItemId(own)) for note in notes.values()])
            [written] = await store.commit([claim], self._item.now.timestamp())
            if written is not None:
                plan = plan._replace(claims=list(notes))
                if not await self._step.run_sync(lambda: any(map(self._is_taken, names))):
                    return plan
        return plan._replace(names=self._tagged(plan.names))

    async def _require_mount(self) -> None:
        """A marker file would not outlast a receiver that empties the folder, so the store has the mount."""
        place, step = self._place, self._step
        if place.origin:
            return
        note = await MOUNTS.get(step.store, digest(f"{socket.gethostname()} {place.address}"))
        known, mount = note.value.path, await step.run_sync(_mount_point, place.path)
        if known is not None and len(mount) < len(known) and not await step.run_sync(self._is_taken, DRAFTS):
            raise FolderUnavailableError(
                f"{known!r} is not mounted, so nothing is delivered to {place.address!r}. "
                f"If that is a plain folder now, make the folder {DRAFTS} in it."
            )
        if mount != known:
            await note.write(step.store, KnownMount(mount), self._item.now.timestamp())

    def _is_operators_retry(self) -> bool:
        return last_entry(self._item.record) == "retried" and self._item.attempt == 1

    def _exists(self, plan: Plan) -> bool:
        """Where folders are only prefixes, the server itself says if it is away."""
        return (
            not self._filesystem.renames or self._filesystem.stat(join(self._drafts, plan.folder)) is not None
        )

    def _write(self, files: Mapping[str, File], owner: str) -> Plan:
        filesystem, record = self._filesystem, self._item.record
        folder = join(self._drafts, name := f"{record.id}-{record.version}-{owner}-{random_hex(4)}")
        try:
            for _ in range(5):
                with suppress(OSError):  # another delivery may just have removed the empty parent
                    make_folder_and_parents(filesystem, folder)
                    break
            else:
                make_folder_and_parents(filesystem, folder)
            for number, file in enumerate(files.values()):
                with file.open() as content:
                    filesystem.write(draft := f"{folder}/{number}", content)
                if (copy := filesystem.stat(draft)) is None or copy.size != file.size:
                    raise OSError(
                        errno.EIO, f"The copy has {copy.size if copy else 0} of {file.size} bytes", draft
                    )
            for number in range(len(files)) if self._marker else ():
                filesystem.write(f"{folder}/{number}.marker", io.BytesIO())
            filesystem.sync([folder, self._drafts, self._place.path, parent(self._place.path)])
        except Exception:
            with suppress(OSError):
                remove_tree(filesystem, folder)
            raise
        return Plan(name, list(files), self._marker)

    def _tagged(self, names: Collection[str]) -> list[str]:
        spares = tagged(names, self._item.id)
        return [spares[name] for name in names]

    @staticmethod
    def _markers(names: Collection[str], marker: str | None) -> list[str]:
        return [fitted(name, append=marker) for name in names] if marker else []

    def _is_taken(self, name: str) -> bool:
        return self._filesystem.stat(join(self._place.path, name)) is not None

    def _publish(self, plan: Plan, is_new: bool) -> Plan:
        """Gives the plan as over, or with other names where a file cannot have its own."""
        names, own = plan.names, self._item.id
        # `_named` found them free, but the commit since then may have taken long.
        if is_new and any(own not in name and self._is_taken(name) for name in names[1:]):
            return plan._replace(names=self._tagged(names))
        for number, name in enumerate(names):
            try:
                self._move(plan, f"{number}", name, is_own_name=own in name or self._is_sole_writer)
            except FileExistsError as refusal:
                # In an older plan, another attempt may be moving any file, and a second name could double it.
                is_untouched = len(names) == 1 or (is_new and number == 0)
                return self._renamed(plan, number, refusal, is_untouched)
            except io.UnsupportedOperation as refusal:
                # What refuses this attempt refuses the others too, so drafts that are there now will stay.
                is_untouched = all(self._is_there(plan, f"{each}") for each in range(len(names)))
                return self._renamed(plan, number, refusal, is_untouched)
        self._sync(plan, names)  # before the markers, so that no power cut leaves one without its file
        self._mark(plan)
        self._require(plan)
        return plan._replace(is_over=True)

    def _mark(self, plan: Plan) -> None:
        markers = self._markers(plan.names, plan.marker)
        for number, name in enumerate(markers):
            try:
                self._move(plan, f"{number}.marker", name, is_own_name=True)
            except FileExistsError:
                if not self._is_taken(name):  # one that is there already will do
                    raise
        if markers:
            self._sync(plan, markers)

    def _move(self, plan: Plan, draft: str, name: str, *, is_own_name: bool) -> None:
        """Give a draft its name, unless an earlier attempt has."""
        source, root = self._path_of(plan, draft), self._place.path
        if (
            self._is_there(plan, draft)
            and not publish(self._filesystem, source, root, name, is_own_name=is_own_name)
            and self._is_there(plan, draft)
        ):
            raise FileExistsError(errno.EEXIST, "A file is in the way", join(root, name))

    def _sync(self, plan: Plan, names: Collection[str]) -> None:
        targets = (folder for name in names for folder in folders_of(self._place.path, name))
        self._filesystem.sync(dict.fromkeys([join(self._drafts, plan.folder), *targets]))

    def _renamed(self, plan: Plan, number: int, refusal: OSError, is_untouched: bool) -> Plan:
        """The plan with the item's id in all names. Once a file may have gone, it takes an operator."""
        names, spares = plan.names, self._tagged(plan.names)
        if self._item.id in names[number]:
            raise refusal
        if not is_untouched:
            if not self._is_operators_retry():
                raise type(refusal)(f"{refusal}. {_HALFWAY}") from refusal
            spares = [*names[:number], spares[number], *names[number + 1 :]]
        logger.info("%r cannot be delivered under that name, and gets another", names[number])
        return plan._replace(names=spares)

    def _path_of(self, plan: Plan, draft: str) -> str:
        return join(self._drafts, f"{plan.folder}/{draft}")

    def _is_there(self, plan: Plan, draft: str) -> bool:
        """Twice, since the mount may have been away for the first look, and be back by now."""
        path = self._path_of(plan, draft)
        if self._filesystem.stat(path) is None:
            self._require(plan)
        return self._filesystem.stat(path) is not None

    def _require(self, plan: Plan) -> None:
        if not self._exists(plan):
            raise FolderUnavailableError(
                f"The drafts in {self._place.address}/{DRAFTS} are gone, so its files may not have been "
                "delivered. If the folder is mounted and they have not arrived, retry delivers them anew."
            )

    async def _sweep(self) -> None:
        """Delete the drafts that attempts at any item have left, and that nothing needs."""
        step = self._step
        with suppress(OSError, StoreUnavailableError):
            listed = await step.run_sync(self._filesystem.list, self._drafts)
            tries = [match for entry in listed if (match := _TRY.fullmatch(entry.name))]
            records = await step.store.get([match["item"] for match in tries]) if tries else {}
            for match in tries:
                folder, record = match[0], records.get(match["item"])
                if record is None:  # it was pruned or erased, or is another store's
                    is_ours = match["owner"] == owner_of(await step.store.open())
                    is_garbage = is_ours or bool(await ERASED.read(step.store, [match["item"]]))
                else:
                    is_past = record.version > int(match["version"])
                    is_garbage = is_past and all(plan.folder != folder for plan in _plans(record))
                if is_garbage:
                    logger.info("Removing the drafts in %s, which nothing will deliver", folder)
                    await step.run_sync(remove_tree, self._filesystem, join(self._drafts, folder))
            await step.run_sync(self._filesystem.remove_folder, self._drafts)


def _mount_point(folder: str) -> str:
    path = Path(folder).resolve()
    return str(next(each for each in (path, *path.parents) if each == each.parent or os.path.ismount(each)))


def _plans(record: Record) -> list[Plan]:
    return [Plan(*saved) for calls in Journal.of(record).checkpoints.values() for saved in calls.values()]
