"""Whether a job works now. Combine conditions with `&`, `|` and `~`."""

from jobflow.conditions.during import During
from jobflow.conditions.files import FileAvailable
from jobflow.conditions.items import ItemAvailable
from jobflow.conditions.when import When

__all__ = ["During", "FileAvailable", "ItemAvailable", "When"]
