"""The attachments that hold others: which can be opened, and what the rest may hide."""

import io
import posixpath
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from asn1crypto import cms

from jobflow.files.patterns import Patterns
from jobflow.files.safe_names import safe_name
from jobflow.pollers.mail.mime import FORWARDS, Part, UnreadableError

Wrapper = Literal["message", "smime", "winmail", "zip", "sealed"]

#: How the half of a Mac's file starts that has only its icon and the like, and how both in one do.
APPLE_DOUBLE, APPLE_SINGLE = b"\x00\x05\x16\x07", b"\x00\x05\x16\x00"
PGP_MESSAGE = re.compile(rb"^-----BEGIN PGP MESSAGE-----\r?$", re.MULTILINE)
# In winmail.dat, the field that opens each attachment.
_TNEF_ATTACHMENT = b"\x02\x02\x90\x06\x00"
_MAX_MEMBERS = 10_000

#: These hold one file, and add their extension to its name.
_OF_ONE_FILE = (".p7m", ".p7s", ".gz", ".bz2", ".xz", ".pgp", ".gpg", ".asc", ".hqx")
_WRAPPERS: dict[Wrapper, tuple[str, ...]] = {
    "message": (*FORWARDS, ".eml"),
    "smime": ("application/pkcs7-mime", ".p7m"),
    "winmail": ("application/ms-tnef", "application/vnd.ms-tnef", "winmail.dat", "win.dat"),
    "zip": ("application/zip", "application/zip-compressed", ".zip"),
    "sealed": (
        *("application/vnd.ms-outlook", ".msg", ".rpmsg", ".mbox", ".pgp", ".gpg", ".hqx"),
        *("application/gzip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz"),
    ),
}
_STARTS: dict[Wrapper, bytes] = {
    "message": rb"(?is)(?=[\w-]{1,80}:)(?:(?!\n\r?\n).)*?(?:^|\n)content-type:",
    "winmail": rb"\x78\x9f\x3e\x22",
    "zip": rb"PK\x03\x04",
    "sealed": rb"\x1f\x8b\x08|7z\xbc\xaf|Rar!\x1a|-----BEGIN PGP MESSAGE",
}
# These extensions do not say what is inside. A document's does, though the document may be a ZIP.
_VAGUE_NAME = re.compile(r"(?i)(?!.*\.[a-z][a-z\d]{1,7}\Z)|.*\.(dat|bin|tmp|asc)\Z")


def wrapper_of(kind: str, names: Sequence[str], content: bytes = b"") -> Wrapper | None:
    """By its type, by any of its names or, where those say nothing, by how it starts."""
    lowered = [name.lower() for name in names]
    marks = {kind.replace("/x-", "/"), *lowered, *(posixpath.splitext(name)[1] for name in lowered)}
    found = [wrapper for wrapper, signs in _WRAPPERS.items() if not marks.isdisjoint(signs)]
    if all(map(_VAGUE_NAME.match, names)):
        found += [wrapper for wrapper, start in _STARTS.items() if re.match(start, content[:65_536])]
    if ".p7s" in marks:  # most are only a signature, and damage to one hides nothing
        with suppress(UnreadableError):
            found += ["smime"] if signed_content(content, "") else []
    return next(iter(found), None)


def inner_name(name: str) -> str | None:
    """The name of the file in `a.xml.p7m` or `a.csv.gz`, if it says what that is."""
    stem, extension = posixpath.splitext(name)
    return stem if extension.lower() in _OF_ONE_FILE and not _VAGUE_NAME.match(stem) else None


def signed_content(content: bytes, label: str) -> bytes | None:
    """What an S/MIME part signs, or None if it has only certificates. The signature is not checked."""
    try:
        info = cms.ContentInfo.load(content)
        if info["content_type"].native != "signed_data":
            raise UnreadableError(f"{label} is encrypted")
        signed: bytes | None = info["content"]["encap_content_info"]["content"].native
    except UnreadableError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        raise UnreadableError(f"the S/MIME of {label} is broken") from None
    return signed


def require_nothing_inside(wrapper: Wrapper, part: Part, patterns: Patterns) -> None:
    """For a wrapper that is not opened. Raises if it holds a file that matches, or may."""
    if wrapper == "winmail":
        if _TNEF_ATTACHMENT in part.exact_content():
            raise UnreadableError(
                f"{part.label} has files in Outlook's own format. Ask for HTML or plain text mail"
            )
        return
    names = _members(part.exact_content()) if wrapper == "zip" else [inner_name(safe_name(part.name))]
    if any(name is None or patterns.matches(name) or wrapper_of("", [name]) for name in names):
        raise UnreadableError(
            f"{part.label} may hold a file that matches. To be given it, add it to the pattern"
        )


def _members(content: bytes) -> Sequence[str | None]:
    """The names in a ZIP. None stands for those that cannot be read."""
    if content.count(b"PK\1\2") <= _MAX_MEMBERS:
        with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
            return [posixpath.basename(name) for name in zipfile.ZipFile(io.BytesIO(content)).namelist()]
    return [None]
