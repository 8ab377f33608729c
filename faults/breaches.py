"""One way to break each rule of `jobflow.files`, to show that the simulator notices.

Unlike the rest of the simulator, these reach into private names. Each is applied in a worker process.
"""

import errno
from copy import copy
from types import SimpleNamespace

import attrs

from faults.disk import MountedDisk
from faults.world import World
from jobflow.files import archive, filing, intake, recovery, sentinel, spool, targets, transfer, verify
from jobflow.files.withdrawal import Withdrawal
from jobflow.files.withdrawn import Withdrawn
from jobflow.model.fileset import FileState


def nothing_is_adopted():
    async def find_none(*_, **__):
        return [], 0

    recovery.find_orphans = find_none


def a_rename_falls_back_to_a_copy():
    def with_fallback(move):
        def moving(self, source, target, *rest):
            try:
                move(self, source, target, *rest)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                self.write(target, self.open(source))
                self.remove(source)

        return moving

    MountedDisk.move, MountedDisk.publish = (
        with_fallback(MountedDisk.move),
        with_fallback(MountedDisk.publish),
    )


def fingerprints_are_not_compared():
    verify.Verifier.change = lambda *_: None


def files_move_before_their_names_are_committed():
    plan = filing.Filing._plan

    def plan_and_move(self, *args):
        transition = plan(self, *args)
        self._publish(transition.record)
        return transition

    filing.Filing._plan = plan_and_move


def publishing_replaces():
    targets.tagged = lambda names, tag: {name: name for name in names}
    transfer._publish = lambda filesystem, source, target, _: filesystem.move(source, target)


def whatever_has_the_name_is_withdrawn():
    Withdrawal._is_ours = lambda *_, **__: True


def an_overtaken_poller_goes_on():
    commit = intake.commit

    async def unchecked(*_):
        pass

    async def with_a_fresh_token(context, transitions):
        [transition] = transitions
        token, *notes = transition.notes
        stored = await context.store.notes(token.scope, [token.name])
        return await commit(context, [transition._replace(notes=[*(stored or [token]), *notes])])

    intake.Intake._check_token, intake.commit = unchecked, with_a_fresh_token


def a_delete_after_a_copy_is_unconditional():
    def copy_and_delete(self, source, target, expected, *, replace):
        if not replace and self.stat(target):
            raise FileExistsError(errno.EEXIST, target)
        self.write(target, self.open(source))
        self.remove(source)

    MountedDisk._copy_and_delete = copy_and_delete


def any_stores_files_are_adopted():
    recovery.is_gone = lambda *_: True


def a_missing_marker_is_no_outage():
    sentinel.MountSentinel.require = lambda self: None


def files_are_deleted_before_that_is_committed():
    withdraw = Withdrawal._withdraw

    def withdraw_and_delete(self, *args):
        transition = withdraw(self, *args)
        if transition.record.file_state == FileState.DELETING:
            Withdrawn(self._spool, self._archive, self._context)._delete(transition.record)
        return transition

    Withdrawal._withdraw = withdraw_and_delete


def a_file_that_looks_the_same_is_the_same_filing():
    find = Withdrawal._find

    def find_as_the_holder(self, record, ref):
        claimant = copy(self)
        claimant._claims = SimpleNamespace(holder=lambda name: record.id)
        return find(claimant, record, ref)

    Withdrawal._find = find_as_the_holder


def private_names_have_no_finder():
    archive.Archive._undo_file = lambda *_: None


def nothing_is_synced():
    MountedDisk.sync = lambda *_: None


def a_copy_is_not_checked():
    stage = transfer.stage

    class Trusting:
        """Says of any copy that it has the size of its source."""

        def __init__(self, filesystem, entry):
            self._filesystem, self._entry = filesystem, entry

        def __getattr__(self, name):
            return (lambda path: self._entry) if name == "stat" else getattr(self._filesystem, name)

    transfer.stage = lambda source, path, entry, target, *rest: stage(
        source, path, entry, Trusting(target, entry), *rest
    )


def all_that_lies_in_a_folder_is_input():
    recovery._inputs = lambda label, present: present.values()
    recovery.Move = lambda source, entry, role="input": spool.Move(source, entry)


#: By rule. Rule 17 is about links and bind mounts, so tests/folders/test_places.py has it on a real disk.
BREACHES = {
    1: nothing_is_adopted,
    2: a_rename_falls_back_to_a_copy,
    3: fingerprints_are_not_compared,
    4: files_move_before_their_names_are_committed,
    5: publishing_replaces,
    6: whatever_has_the_name_is_withdrawn,
    7: an_overtaken_poller_goes_on,
    8: a_delete_after_a_copy_is_unconditional,
    9: any_stores_files_are_adopted,
    10: a_missing_marker_is_no_outage,
    11: files_are_deleted_before_that_is_committed,
    12: a_file_that_looks_the_same_is_the_same_filing,
    13: private_names_have_no_finder,
    14: nothing_is_synced,
    15: a_copy_is_not_checked,
    16: all_that_lies_in_a_folder_is_input,
}


def _aim(*habits, **settings):
    """One name, sent often to a plain folder, and many pauses."""
    plain = dict.fromkeys(["batch", "keep", "keep_records"]) | dict.fromkeys(
        ["bucket", "server", "in_place", "deduplicate"], False
    )
    plain |= {"layout": "below", "ready": "immediately", "steps": 1, "names": 1, "arrivals": 4}
    plain |= {"faults": ("pause", "hang"), "fault_count": 8, "fault_rate": 0.08, "habits": frozenset(habits)}
    return plain | settings


#: Some breaches show only when several rare things meet. These settings of the scenario make them meet often.
AIMS = {
    6: _aim("swap", failure_rate=1, keep_failed=12),
    7: _aim(failure_rate=0, keep_records=1, aim="commit"),
    8: _aim(bucket=True, aim="remove"),
    10: _aim("retry", failure_rate=0.5, steps=2, faults=("dropped mount",), aim=""),
    11: _aim("retry", failure_rate=1, keep_failed=4, engines=1, aim="/.jobflow-work"),
    12: _aim("drop again", failure_rate=1, keep_failed=12, arrivals=1),
    13: _aim("retry", failure_rate=1, keep_failed=4, aim="/.jobflow-work"),
    16: _aim("output", "lose the store", "hold", failure_rate=0.5, steps=2),
}


def aim_at(rule, *, broken):
    """Prepare a worker process for runs that put one rule to the test."""
    World.narrowed = lambda self, scenario: attrs.evolve(scenario, **AIMS.get(rule, {}))
    if broken:
        BREACHES[rule]()
