"""The attachments that hold others: which can be opened, and what the rest may hide."""

import io
import posixpath
import zipfile
from typing import Literal

from asn1crypto import cms

from jobflow.files.patterns import Patterns
from jobflow.pollers.mail.mime import FORWARDS, UnreadableError

Wrapper = Literal["message", "smime", "winmail", "zip", "sealed"]

#: How the half of a Mac's file starts that has only its icon and the like.
APPLE_DOUBLE = b"\x00\x05\x16\x07"
# In winmail.dat, the field that opens each attachment.
_TNEF_ATTACHMENT = b"\x02\x02\x90\x06\x00"
_MAX_MEMBERS = 10_000

_WRAPPERS: dict[Wrapper, tuple[str, ...]] = {
    "message": (*FORWARDS, ".eml"),
    "smime": ("application/pkcs7-mime", ".p7m"),
    "winmail": ("application/ms-tnef", "application/vnd.ms-tnef", "winmail.dat", "win.dat"),
    "zip": ("application/zip", "application/zip-compressed", ".zip"),
    "sealed": (
        *("application/vnd.ms-outlook", ".msg", ".rpmsg", ".pgp", ".gpg"),
        *(".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz"),
    ),
}


def wrapper_of(kind: str, name: str) -> Wrapper | None:
    marks = {kind.replace("/x-", "/"), name.lower(), posixpath.splitext(name.lower())[1]}
    return next((wrapper for wrapper, signs in _WRAPPERS.items() if not marks.isdisjoint(signs)), None)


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


def require_nothing_inside(wrapper: Wrapper, content: bytes, label: str, patterns: Patterns) -> None:
    """For a wrapper that is not opened. Raises if it holds a file that matches, or may."""
    if wrapper == "winmail":
        if _TNEF_ATTACHMENT in content:
            raise UnreadableError(
                f"{label} has files in Outlook's own format. Ask for HTML or plain text mail"
            )
    elif wrapper != "zip" or _zip_may_hold(content, patterns):
        raise UnreadableError(f"{label} may hold a file that matches. To be given it, add it to the pattern")


def _zip_may_hold(content: bytes, patterns: Patterns) -> bool:
    if content.count(b"PK\1\2") > _MAX_MEMBERS:
        return True
    try:
        names = map(posixpath.basename, zipfile.ZipFile(io.BytesIO(content)).namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return True
    return any(patterns.matches(name) or wrapper_of("", name) for name in names)
