"""Comparing an item's files in the spool with what passed readiness. It all blocks."""

from collections.abc import Mapping
from functools import partial

from jobflow.files.handles import Candidate
from jobflow.files.names import join
from jobflow.files.readiness import BEING_WRITTEN, ask
from jobflow.files.settings import FileSettings
from jobflow.files.spool import Spool, ref_of
from jobflow.files.staging import is_written
from jobflow.model.fileset import FileSet
from jobflow.model.filestore import FileCheck
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Record
from jobflow.values.times import format_duration

#: A file that keeps changing under its handler is being changed by that handler.
MAX_RESTARTS = 10
#: Whatever the rule, a file that was caught changing is left alone for this many seconds.
LEAST_SETTLING = 1


class Verifier:
    """The checks around each step of one job's items."""

    def __init__(self, spool: Spool, file_settings: FileSettings) -> None:
        self._spool = spool
        self._file_settings = file_settings
        self._settling = max(file_settings.ready.quiet_seconds, LEAST_SETTLING)

    def before_step(self, record: Record, now: float) -> FileCheck:
        files = FileSet.of(record)
        if not files.unique:
            return FileCheck("superseded", files, "it was found with done=None, and its file is taken anew")
        entries = self.look_at(files)
        if record.failed_in is not None:  # an `on_error` job is told of a missing or changed file too
            return FileCheck("intact", files)
        if not (files.inputs or files.home):
            return FileCheck("unusable", files, "It has only files that a handler wrote, and no input.")
        for ref in files.inputs:
            if ref.name not in entries:
                return FileCheck(
                    "unusable", files, f"The file {ref.name!r} is no longer in the queue folder."
                )
        if change := self.change(files, entries, now):
            return _written_to(change) if is_written(files.unique) else change
        return FileCheck("intact", files) if files.unsettled_since is None else self._settle(files, now)

    def before_commit(self, record: Record, now: float) -> FileCheck:
        files = FileSet.of(record)
        # A file that is gone was moved on by its handler, which is the handler's right.
        change = self.change(files, self.look_at(files), now)
        if change is None or record.failed_in is not None:
            return FileCheck("intact", files)
        if is_written(files.unique):
            return _written_to(change)
        if files.restarts < MAX_RESTARTS:
            return change._replace(files=change.files._replace(restarts=files.restarts + 1))
        reason = (
            f"The file changed during {MAX_RESTARTS + 1} attempts. A handler must not write to its input."
        )
        return FileCheck("unusable", files, reason)

    def look_at(self, files: FileSet) -> dict[str, Entry]:
        entries = (self._spool.stat(files.unique, ref.name) for ref in files.inputs)
        return {entry.name: entry for entry in entries if entry is not None and entry.kind == "file"}

    def change(self, files: FileSet, entries: Mapping[str, Entry], now: float) -> FileCheck | None:
        """What follows if an input that is there differs from what passed readiness."""
        changed = {
            ref.name: ref_of(entry)
            for ref in files.inputs
            if (entry := entries.get(ref.name))
            and entry.kind == "file"
            and entry.fingerprint != ref.fingerprint
        }
        if not changed:
            return None
        unsettled = files._replace(
            refs=tuple(changed.get(r.name, r) for r in files.refs), unsettled_since=now
        )
        reason = f"{next(iter(changed))!r} changed after it was taken, and must become ready again"
        is_news = files.unsettled_since is None
        return FileCheck("changed" if is_news else "unready", unsettled, reason, self._settling)

    def _settle(self, files: FileSet, now: float) -> FileCheck:
        assert files.unsettled_since is not None
        if is_written(files.unique):  # it was whole when it was handed over
            return FileCheck("intact", files._replace(unsettled_since=None))
        spool, limit = self._spool, self._file_settings.give_up_after.total_seconds()
        if missing := [name for name in files.lacks if not self._is_late_marker(name)]:
            reason = (
                f"{files.inputs[0].name!r} never became ready, since {missing[0]!r} did not come. "
                "Move it back to the watched folder, and add that."
            )
            return FileCheck("unusable", files, reason)
        if (unchanged_for := now - files.unsettled_since) < 0:  # the clock was set back
            files, unchanged_for = files._replace(unsettled_since=now), 0
        if unchanged_for < self._settling - 0.001:  # a due time, less its delay, is not exact in floats
            wait = min(self._settling - unchanged_for, self._settling)
            return FileCheck("unready", files, "its file has not been quiet for long enough", wait)
        for ref in files.inputs:
            file = Candidate(spool.filesystem, spool.path_of(files.unique, ref.name), ref.name, ref.size)
            objection = ask(self._file_settings.ready, file, unchanged_for)
            if objection and objection.is_error:  # an outage is not held against the file, even if it is over
                spool.sentinel.require()
                objection = ask(self._file_settings.ready, file, unchanged_for)
            if objection:
                if unchanged_for >= limit and objection.reason != BEING_WRITTEN.reason:
                    return FileCheck("unusable", files, given_up(ref.name, objection.reason, limit))
                reason = f"{ref.name!r} is not ready: {objection.reason}"
                return FileCheck("unready", files, reason, self._settling)
        spool.sync({files.unique: [ref.name for ref in files.inputs]})
        return FileCheck("intact", files._replace(unsettled_since=None, lacks=()))

    def _is_late_marker(self, name: str) -> bool:
        """Whether that marker came after its file was given up on, and before any other file of its name."""
        root, suffix = self._spool.root, self._file_settings.ready.marker_suffix
        if suffix is None or not name.endswith(suffix):
            return False
        looks = (partial(root.filesystem.stat, join(root.path, n)) for n in (name, name.removesuffix(suffix)))
        marker, file = map(self._spool.sentinel.confirm, looks)
        return marker is not None and file is None


def _written_to(change: FileCheck) -> FileCheck:
    return FileCheck("unusable", change.files, "An input was changed. A handler must not write to its input.")


def given_up(name: str, objection: str, seconds: float) -> str:
    return f"{name!r} stayed unchanged for {format_duration(seconds)} and never became ready: {objection}."
