"""A condition."""

import shutil
from pathlib import Path

import attrs

from jobflow import Condition, Context


@attrs.frozen
class DiskFree(Condition):
    """Holds while the disk of `folder` has this much room."""

    megabytes: int = attrs.field(validator=attrs.validators.gt(0))
    folder: Path = Path()

    async def holds(self, context: Context) -> bool:
        usage = await context.run_sync(shutil.disk_usage, self.folder)
        return usage.free >= self.megabytes * 1_000_000

    def __str__(self) -> str:
        return f"{self.megabytes} MB are free in {self.folder}"
