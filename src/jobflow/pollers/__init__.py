"""Where jobs look for work, and the rules for when a file is ready."""

from jobflow.files.patterns import TEMPORARY
from jobflow.files.readiness import Immediately, Marker, Quiet
from jobflow.pollers.folder import Companions, Destination, Folder, Subfolders
from jobflow.pollers.mail import Mailbox
from jobflow.pollers.query import Query

__all__ = [
    "TEMPORARY",
    "Companions",
    "Destination",
    "Folder",
    "Immediately",
    "Mailbox",
    "Marker",
    "Query",
    "Quiet",
    "Subfolders",
]
