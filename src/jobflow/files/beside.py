"""What handlers write beside their inputs. It all blocks.

In a local spool that is the item's own folder, which all its attempts share. So a step commits a copy, and
the file itself is only left there for later steps to find. A failed attempt's is deleted.
"""

from collections.abc import Mapping, Sequence

from jobflow.files.handles import StoredFile
from jobflow.files.names import join, parent
from jobflow.files.spool import Spool, Unique
from jobflow.model.files import File
from jobflow.model.fileset import OUTPUT, FileRef, FileSet
from jobflow.model.history import was_cut_short
from jobflow.model.sources import Source
from jobflow.protocols.filesystem import Entry
from jobflow.protocols.store import Record
from jobflow.values.errors import ConfigError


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


def tidy(spool: Spool, record: Record) -> dict[str, str]:
    """Before a step. Gives the fingerprints of what earlier steps left beside the inputs, and committed."""
    files, committed = FileSet.of(record), {}
    present, outputs = spool.contents(files.unique), files.outputs
    for name, entry in unlisted(files, present).items():
        if OUTPUT.match(name):  # it may be a later attempt's, if this one is late
            continue
        if output := outputs.get(files.name_of(name)):
            is_spoilt = is_debris(record, present) and output.name in present
            committed[name] = (_restored(spool, files, output, entry) if is_spoilt else entry).fingerprint
        elif is_debris(record, present):
            spool.remove(files.unique, name)
    return committed


def _restored(spool: Spool, files: FileSet, output: FileRef, entry: Entry) -> Entry:
    """A failed attempt may have written to the file that was committed as this output."""
    with spool.filesystem.open(spool.path_of(files.unique, output.name)) as content:
        spool.remove(files.unique, entry.name)
        spool.write(files.unique, entry.name, content)
    return spool.stat(files.unique, entry.name) or entry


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
