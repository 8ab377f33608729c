"""Where one attempt writes its outputs and, in another process, its progress."""

import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import attrs

from jobflow.model.progress import Progress


def _new_path() -> Path:
    return Path(tempfile.gettempdir(), f"jobflow-{secrets.token_hex(8)}")


@attrs.define
class Workspace:
    """A temporary folder, which is made on first use by whichever process runs the handler."""

    path: Path = attrs.Factory(_new_path)
    keeps: dict[str, bool] = attrs.Factory(dict)  # for each name that was asked for
    _next_report: float = 0

    def new_path(self, name: str) -> Path:
        self.path.mkdir(mode=0o700, exist_ok=True)
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def output(self, name: str, keep: bool) -> Path:
        self.keeps[name] = keep
        return self.new_path(f"outputs/{name}")

    def outputs(self) -> Iterator[tuple[str, Path, bool]]:
        """The name, path and `keep` of each file that was written, in a folder that was asked for too."""
        for folder, _, names in sorted(os.walk(root := self.path / "outputs")):
            for path in filter(Path.is_file, (Path(folder, name) for name in sorted(names))):
                name = path.relative_to(root)
                asked = (each.as_posix() for each in (name, *name.parents))
                yield name.as_posix(), path, next((self.keeps[n] for n in asked if n in self.keeps), True)

    def report(self, progress: Progress) -> None:
        """From another process, to the engine's."""
        # A few in a row are all written, so that the last before a long piece of work is not dropped.
        self._next_report = max(self._next_report, time.monotonic() - 1)
        if self._next_report <= time.monotonic() or progress.done == progress.of:
            self._next_report += 0.1
            (draft := self.new_path("progress.new")).write_text(json.dumps(progress))
            with suppress(PermissionError):  # on Windows, while the engine reads the last one
                draft.replace(self.path / "progress")

    def progress(self) -> Progress | None:
        try:
            return Progress(*json.loads((self.path / "progress").read_text()))
        except OSError:
            return None

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
