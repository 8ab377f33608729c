"""What handlers write beside their inputs. It all blocks.

In a local spool that is the item's own folder, which all its attempts share. So a step commits a copy, and
the file itself is only left there for later steps to find. A failed attempt's is deleted.

A paused engine must not delete what its successor has written under the same name. So an attempt makes a bin,
checks that it still holds its item, and only then moves files into the bin. A successor removes every bin.
"""

import errno
from collections.abc import Mapping, Sequence
from functools import partial

from jobflow.files.handles import StoredFile
from jobflow.files.listing import remove_tree
from jobflow.files.names import OURS, join, parent
from jobflow.files.spool import Spool, Unique, users_files
from jobflow.model.files import File
from jobflow.model.fileset import OUTPUT, FileRef, FileSet
from jobflow.model.filestore import FileCheck
from jobflow.model.history import was_cut_short
from jobflow.model.sources import Source
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Record
from jobflow.runtime.ids import random_hex
from jobflow.values.errors import ConfigError

_BIN = f"{OURS}-bin-"


def unlisted(files: FileSet, present: Mapping[str, Entry]) -> dict[str, Entry]:
    """What is in an item's folder, and not in its record."""
    known = {ref.name for ref in files.refs}
    return {name: entry for name, entry in present.items() if name not in known}


def is_debris(record: Record, present: Mapping[str, Entry]) -> bool:
    """Whether the files beside an item's inputs that no step committed are those of a failed attempt.

    Not if an input is gone or changed, since one of them may be that input. Format 1 committed none.
    """
    files = FileSet.of(record)
    is_intact = all(r.name in present and present[r.name].fingerprint == r.fingerprint for r in files.inputs)
    return is_intact and bool(Unique.parse(files.unique).label) and was_cut_short(record)


def before_step(spool: Spool, record: Record, check: FileCheck) -> FileCheck:
    """Add to a check what earlier steps left beside the inputs, or how to undo a failed attempt's writes."""
    files = FileSet.of(record)
    present = _without_bins(spool, files.unique)
    names = [name for name in unlisted(files, present) if not OUTPUT.match(name)]
    if not (names and is_debris(record, present)):
        return check._replace(beside=_committed(files, present))
    disk, outputs, path_of = spool.filesystem, files.outputs, partial(spool.path_of, files.unique)
    disk.make_folder(bin_path := path_of(_BIN + random_hex(8)))

    def tidy(*_: object) -> FileCheck:
        for number, name in enumerate(names):
            if (output := outputs.get(files.name_of(name))) is None:
                disk.move(path_of(name), f"{bin_path}/{number}")
            elif output.name in present:  # the failed attempt may have written to it
                with disk.open(path_of(output.name)) as content:
                    disk.write(copy := f"{bin_path}/copy", content)
                disk.move(copy, path_of(name))
        return check._replace(beside=_committed(files, _without_bins(spool, files.unique)))

    return check._replace(tidy=tidy)


def _without_bins(spool: Spool, unique: str) -> dict[str, Entry]:
    """Remove the bins in an item's folder, and give the files that are there after that."""
    for _ in range(3):
        entries = spool.sentinel.confirm(lambda: spool.everything_in(unique))
        if not (bins := [e.name for e in entries if e.kind == "folder" and e.name.startswith(_BIN)]):
            return users_files(entries)
        for name in bins:
            remove_tree(spool.filesystem, spool.path_of(unique, name))
    raise OSError(errno.EBUSY, "What a failed attempt wrote cannot be deleted", spool.path_of(unique))


def _committed(files: FileSet, present: Mapping[str, Entry]) -> dict[str, str]:
    """The fingerprints of the files beside the inputs that earlier steps have committed a copy of."""
    outputs, found = files.outputs, unlisted(files, present).items()
    return {n: entry.fingerprint for n, entry in found if not OUTPUT.match(n) and files.name_of(n) in outputs}


def changes(
    spool: Spool, files: FileSet, before: Mapping[str, str]
) -> tuple[dict[str, Source], list[FileRef]]:
    """What a step has added to the item's folder or changed, by name, and the outputs that it deleted."""
    fixed = {ref.name: ref.fingerprint if ref.role == "output" else None for ref in files.refs}
    present, outputs = spool.contents(files.unique), files.outputs
    written: dict[str, Source] = {
        files.name_of(name): StoredFile(spool.filesystem, spool.path_of(files.unique, name), name, entry.size)
        for name, entry in present.items()
        if entry.kind == "file" and not OUTPUT.match(name)
        if fixed.get(name, before.get(name, "")) not in (None, entry.fingerprint)
    }
    return written, [outputs[files.name_of(name)] for name in before.keys() - present.keys()]


def written_beside_copies(files: FileSet, inputs: Sequence[File]) -> dict[str, Source]:
    """The same for remote inputs, of which a handler gets temporary copies."""
    found: dict[str, Source] = {}
    for handle in (each for each in inputs if isinstance(each, StoredFile)):
        for relative, path in handle.written_beside_copy():
            name = join(parent(handle.relative_path), relative)
            if any(name == ref.name for ref in files.inputs):
                raise ConfigError(
                    f"it wrote {name!r}, which is one of its inputs. It must not write to those."
                )
            found[files.name_of(name)] = path
    return found
