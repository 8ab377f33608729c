"""The hot-folder poller."""

from jobflow.files.destination import Destination
from jobflow.pollers.folder.poller import Folder
from jobflow.pollers.folder.units import Companions, Subfolders

__all__ = ["Companions", "Destination", "Folder", "Subfolders"]
