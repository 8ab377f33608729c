"""Which files in a folder count as input. Pollers, conditions and checks all see a folder this way."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import attrs

from jobflow.files.listing import walk
from jobflow.files.names import OURS, join, leaf
from jobflow.files.patterns import Patterns
from jobflow.files.systems import Place
from jobflow.model.context import JobInfo
from jobflow.protocols.filesystem import Entry
from jobflow.values import checks


@attrs.frozen(kw_only=True)
class FolderView:
    """Which files one job would take, and where it would file them."""

    root: Place
    patterns: Patterns
    recursive: bool
    ignore: Patterns
    outputs: tuple[Place, ...]  # `done` and `failed`; none if files are left in place

    def __attrs_post_init__(self) -> None:
        checks.flag(self.recursive, "recursive")
        checks.flag(self.patterns.ignore_case, "ignore_case")

    def ignores(self, name: str) -> bool:
        return name.startswith(OURS) or self.ignore.matches(name)

    def excluded(self, views: Iterable["FolderView"], ours: Iterable[Place] = ()) -> frozenset[str]:
        """The subfolders that these views, and this one, file into, and any other places that are ours."""
        paths = map(self.root.path_to, (*ours, *(place for view in (self, *views) for place in view.outputs)))
        return frozenset(map(self.root.compared, filter(None, paths)))

    def reaches(self, place: Place, excluded: frozenset[str], below: str = "") -> bool:
        """Whether files that lie directly in that place, or in a folder `below` it, are looked at."""
        path = self.root.path_to(place)
        if path is not None and below:
            path = join(path, below)
        if not path:
            return path is not None
        parts = path.split("/")
        return all(self._enters("/".join(parts[: n + 1]), excluded) for n in range(len(parts)))

    def _enters(self, folder: str, excluded: frozenset[str]) -> bool:
        return (
            self.recursive and self.root.compared(folder) not in excluded and not self.ignores(leaf(folder))
        )

    def entries(
        self,
        excluded: frozenset[str],
        on_error: Callable[[str, OSError], None] | None = None,
        on_enter: Callable[[str], None] = lambda _: None,
    ) -> Iterator[Entry]:
        """All but the folders, by relative path, whether it matches or not. It blocks."""

        # A bind mount, or a link that was made later, gives a folder a second name that no path shows.
        outputs = {_identity(place, "") for place in self.outputs} - {None} if self.recursive else None

        def enter(folder: str) -> bool:
            if not self._enters(folder, excluded) or (outputs and _identity(self.root, folder) in outputs):
                return False
            on_enter(folder)
            return True

        found = walk(self.root.filesystem, self.root.path, enter, on_error)
        return (entry for entry in found if entry.kind != "folder")

    def __str__(self) -> str:
        return f"{self.patterns} in {self.root}" + (" and its subfolders" if self.recursive else "")


def _identity(place: Place, below: str) -> tuple[int, int] | None:
    """The device and inode of a folder on this machine."""
    with suppress(OSError):
        if (path := place.filesystem.local_path(join(place.path, below))) and (status := path.stat()).st_ino:
            return status.st_dev, status.st_ino
    return None


def view_of(job: JobInfo) -> FolderView | None:
    """The folder that a job polls, if it polls one."""
    view = getattr(job.poller, "view", None)
    return view if isinstance(view, FolderView) else None


def views_of(jobs: Iterable[JobInfo]) -> dict[str, FolderView]:
    return {job.name: view for job in jobs if job.poller is not None and (view := view_of(job))}
