"""Finding a file from a record that was read a while ago. Engines may have moved the file since."""

import errno
from collections.abc import Iterator, Mapping

from jobflow.files.archive import Archive
from jobflow.files.locations import Whereabouts, locations
from jobflow.files.names import join
from jobflow.files.spool import Spool, Unique
from jobflow.files.targets import targets
from jobflow.model.fileset import ArchiveName, FileRef, FileSet, FileState
from jobflow.protocols.filesystem import Entry, FileSystem
from jobflow.protocols.store import Record


def find(
    spool: Spool, archives: Mapping[ArchiveName, Archive], record: Record, ref: FileRef
) -> tuple[FileSystem, str]:
    """The filesystem and path that the file has now. It blocks."""
    for archive, (in_archive, relative, is_shared) in _way(archives, record, ref):
        filesystem = archive.filesystem if in_archive else spool.filesystem
        entry = filesystem.stat(path := join(archive.place.path if in_archive else spool.path, relative))
        if entry and not (is_shared and _is_anothers(record, archive, path, entry, ref)):
            return filesystem, path
    raise FileNotFoundError(
        errno.ENOENT, "It is no longer where it was filed, or was changed there", ref.name
    )


def _is_anothers(record: Record, archive: Archive, path: str, entry: Entry, ref: FileRef) -> bool:
    """Names in `done` are not kept claimed, so there a later item may have filed the same content."""
    is_in_done = record.file_state == FileState.FILED and archive.name == "done"
    return (is_in_done and entry.fingerprint != ref.fingerprint) or not archive.holds(path, entry, ref)


def _way(
    archives: Mapping[ArchiveName, Archive], record: Record, ref: FileRef
) -> Iterator[tuple[Archive, Whereabouts]]:
    """The places that the record names, and then those that the file will reach without anyone's help."""
    files = FileSet.of(record)
    if files.archive is not None or files.previous:
        archive = archives[files.archive or "failed"]
        yield from ((archive, each) for each in locations(record.file_state, files, ref))
        if record.file_state == FileState.RECALLING:
            yield from ((archive, Whereabouts(True, path)) for path in archive.withdrawn_paths(record, ref))
            files = files._replace(unique=str(Unique.parse(files.unique).successor))
        elif record.file_state != FileState.RESTORING:
            return
    for archive in archives.values():
        planned = files._replace(dated=archive.folder_for(record))
        filed = ref.bare()._replace(filed_as=targets(planned)[ref.name])
        yield from ((archive, each) for each in locations(FileState.PUBLISHING, planned, filed))
