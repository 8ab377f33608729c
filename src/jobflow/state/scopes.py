"""Every kind of note. The comment on each scope says what its notes are named by."""

from collections.abc import Mapping
from typing import NamedTuple

from jobflow.model.gate import Gate
from jobflow.model.notes import Alert, JobEntry, Position, Signal
from jobflow.model.reports import Profile, Report
from jobflow.state.codec import Scope


class Holder(NamedTuple):
    """The station that has a lock, if any."""

    station: str = ""


class Seats(NamedTuple):
    """The hosts that may work, each with its stations."""

    hosts: Mapping[str, list[str]] = {}


class RetentionSettings(NamedTuple):
    """For how many seconds one engine keeps things. A job that a mapping leaves out keeps them for ever."""

    host: str = ""
    jobs: tuple[str, ...] = ()  # those that it runs or polls
    keep_records: float | None = None
    keep_failed: Mapping[str, float] = {}
    keep: Mapping[str, float] = {}  # by the job that took the files
    at: float = 0  # when it last said so


class KnownFolder(NamedTuple):
    """A job's folder: the id in its marker file, and the addresses that hosts have for it."""

    id: str | None = None
    addresses: tuple[str, ...] = ()


class KnownMount(NamedTuple):
    """The mount point that a local folder was below."""

    path: str | None = None


class KnownArchive(NamedTuple):
    """A `done` or `failed` that has a marker file."""

    addresses: Mapping[str, str] = {}  # by the address that each host has for the job's folder
    copies: bool = False  # whether it is on another device


class NameClaim(NamedTuple):
    """The item whose file has a name in an archive, and the one that had it before."""

    holder: str = ""
    previous: str = ""


class ItemId(NamedTuple):
    """The item that something went to."""

    item: str = ""


class Action(NamedTuple):
    """What a person did to some items."""

    what: str = ""
    items: tuple[str, ...] = ()
    at: float = 0
    by: str | None = None
    reason: str | None = None


class Trace(NamedTuple):
    """What is left of an item that was erased."""

    job: str = ""
    at: float = 0
    by: str | None = None
    reason: str | None = None


class Moment(NamedTuple):
    """When something was last done."""

    at: float | None = None


class UnreadyFiles(NamedTuple):
    """The files that a poller judged unready: a digest of each one's fingerprint, and since when."""

    files: Mapping[str, tuple[str, float]] = {}


class Version(NamedTuple):
    """The version of a file that is left in place: digests of its fingerprints and of its markers'."""

    files: str = ""
    markers: str = ""
    missing_since: float | None = None


class NewVersions(NamedTuple):
    """The versions that were stored with the last items, by the names of their own notes."""

    versions: Mapping[str, Version] = {}


class Listing(NamedTuple):
    """A key that its source goes on listing: the item that it made, and a digest of the data that it had."""

    item: str = ""
    data: str = ""


class MailReceipt(NamedTuple):
    """The item that a message made, and where the message was last seen."""

    item: str = ""
    numbering: str = ""  # a digest of the mailbox and its UIDVALIDITY. Format 1 did not record it
    uids: tuple[int, ...] = ()
    missing_since: float | None = None


class Bookmark(NamedTuple):
    """How far a job has read a mailbox. It only saves work: the receipts decide what is new."""

    source: str = ""  # the mailbox, its UIDVALIDITY and the settings that select messages
    through: int = 0  # every UID up to this is dealt with, or is in `left`
    # The messages to look at again, with a code and a clause for why. A poll changes only its own copy.
    left: dict[int, tuple[str, str]] = {}  # noqa: RUF012
    reviewed: float | None = None  # when the receipts were last compared with the mailbox


# A job whose entry cannot be read must not run: it may have been on hold.
JOBS = Scope("job", JobEntry(source="stored", state="hold", since=0, active_since=0))  # job
POSITIONS = Scope("position", Position())  # job
EVENTS = Scope("event", Signal(0))  # a fresh id
LOCKS = Scope("lock", Holder())  # the job that is polled
GATES = Scope("gate", Gate())  # job
ALERTS = Scope("alert", Alert())  # its kind, and the job
ACTIONS = Scope("action", Action())  # a fresh id. It is kept only until engines have made events of it
ERASING = Scope("erasing", Trace())  # the item, until it and its parts are gone
ERASED = Scope("erased", Trace())  # the item
CLOCK = Scope("clock", Moment())  # "clock": about the latest time that an engine has seen
PRUNED = Scope("pruned", Moment())  # "pruned": the latest time up to which records may be gone for their age
SEATS = Scope("seats", Seats())  # "seats"

PROFILES = Scope("profile", Profile())  # station
REPORTS = Scope("report", Report())  # station
RETENTION = Scope("retention", RetentionSettings())  # station

FOLDERS = Scope("folder", KnownFolder())  # job
ARCHIVES = Scope("archive", KnownArchive())  # "done" or "failed", the folder's id and the job
MOUNTS = Scope("mount", KnownMount())  # a digest of the host and of a folder that it delivers to
DELIVERIES = Scope("delivery", ItemId())  # a digest of a name that the item is delivering to
INTAKE = Scope("intake", Holder())  # the job whose spool that station swept last
CLAIMS = Scope("claim", NameClaim())  # a digest of the archive and the name
PUT_BACK = Scope("put_back", Moment())  # "put_back": when a sweep last set out to undo a withdrawal
UNREADY = Scope("sightings", UnreadyFiles())  # job

# These four have a scope for each job.
LISTED = Scope("listed", Listing())  # the key
CONTENTS = Scope("content", ItemId())  # a hash of the content
VERSIONS = Scope("seen", Version())  # a digest of the file's name
NEW_VERSIONS = Scope("seen", NewVersions())  # "head"

CONTENTS_TIDIED = Scope("content_tidied", Moment())  # job

MAIL_RECEIPTS = Scope("mail_receipt", MailReceipt())  # a hash of the message, and the job
MAIL_BOOKMARKS = Scope("mail_bookmark", Bookmark())  # job
