"""The names that an item's files are to have in an archive."""

from jobflow.files.names import confined, fitted, join, tagged
from jobflow.model.fileset import FileSet


def targets(files: FileSet, tag: str | None = None) -> dict[str, str]:
    """By their paths in the spool. With a `tag`, the names for when one of the plain ones is taken."""
    names: dict[str, str] = {}
    given: set[str] = set()
    for ref in files.refs:
        if ref.role in ("input", "marker"):
            given.add(names.setdefault(ref.name, confined(ref.name)))
    for ref in files.refs:
        if ref.role == "output":
            name = wanted = confined(join(files.folder, files.name_of(ref.name)))
            repeats = 0
            while name in given:  # it may be named as the input that it was made from
                repeats += 1
                name = fitted(wanted, ".output" if repeats == 1 else f".output{repeats}")
            given.add(names.setdefault(ref.name, name))
    final = {name: name for name in given} if tag is None else tagged(names.values(), tag)
    return {path: join(files.dated, final[name]) for path, name in names.items()}
