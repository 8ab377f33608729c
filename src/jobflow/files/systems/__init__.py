"""The built-in filesystems, and how a location is resolved to one of them."""

from jobflow.files.systems.local import LocalFileSystem
from jobflow.files.systems.locating import locate
from jobflow.files.systems.place import Place

__all__ = ["LocalFileSystem", "Place", "locate"]
