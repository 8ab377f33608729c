"""From a message's bytes to an item's data and files."""

import email.utils
import hashlib
from datetime import UTC, datetime
from email.message import Message
from typing import Any, NamedTuple

from jobflow.files.patterns import Patterns
from jobflow.files.safe_names import Namer
from jobflow.pollers.mail.headers import decoded, plain, text_of
from jobflow.pollers.mail.mime import Part, UnreadableError, parse_headers
from jobflow.pollers.mail.unpacking import BODIES, Unpacker
from jobflow.values.data import describe_error, encode_data

#: The characters of each body, and of each other text, that an item's data holds.
MAX_BODY, MAX_FIELD = 20_000, 1000

ORIGINAL = "message.eml"

# Newer Pythons give no address at all for `a@example.com <a@example.com>`, which is common.
_LENIENT = {"strict": False} if getattr(email.utils, "supports_strict_parsing", False) else {}


class Letter(NamedTuple):
    """A parsed message: the data for its item, and the content of its files by name."""

    data: dict[str, Any]
    files: dict[str, bytes]


def read_letter(raw: bytes, received: datetime | None, patterns: Patterns, *, original: bool) -> Letter:
    """A message that cannot be read in full gives a letter too, which says why and has it as a file."""
    facts = {"received": received and received.isoformat(), "sha256": hashlib.sha256(raw).hexdigest()}
    headers = _headers(Message())
    try:
        headers = _headers(parse_headers(raw))
        found = Unpacker(raw, patterns)
        original |= bool(found.damage)
        contents, files = _contents(found, Namer(ORIGINAL) if original else Namer())
        letter = Letter(headers | facts | contents, files | ({ORIGINAL: raw} if original else {}))
        encode_data(letter.data)
    except Exception as error:  # what a stranger sends must not stop the mail behind it
        cause = str(error) if isinstance(error, UnreadableError) else describe_error(error)
        contents = _no_contents() | {"damage": f"The message cannot be read: {cause.rstrip('.')}."}
        return Letter(headers | facts | contents, {ORIGINAL: raw})
    return letter


def _headers(message: Message) -> dict[str, Any]:
    # The last one: a display name that is not quoted reads as an address of its own.
    name, sender = (_addresses(message, "from") or [("", "")])[-1]
    return {
        "sender": sender,
        "sender_name": decoded(name)[:MAX_FIELD],
        **{
            field.replace("-", "_"): [address for _, address in _addresses(message, field)]
            for field in ("to", "cc", "reply-to")
        },
        "subject": decoded(message.get("subject", ""))[:MAX_FIELD],
        "date": _date(message.get("date", "")),
        "message_id": plain(message.get("message-id", ""))[:MAX_FIELD] or None,
        "in_reply_to": plain(message.get("in-reply-to", ""))[:MAX_FIELD] or None,
    }


def _addresses(message: Message, field: str) -> list[tuple[str, str]]:
    pairs = email.utils.getaddresses([message.get(field, "")], **_LENIENT)
    return [(name, plain(address)) for name, address in pairs if "@" in address]


def _date(text: str) -> str | None:
    try:
        sent = email.utils.parsedate_to_datetime(text)
        return sent.replace(tzinfo=sent.tzinfo or UTC).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        return None


def _no_contents() -> dict[str, Any]:
    return {"text": "", "html": "", "truncated": False, "attachments": [], "ignored": [], "damage": None}


def _contents(found: Unpacker, namer: Namer) -> tuple[dict[str, Any], dict[str, bytes]]:
    data, files = _no_contents(), {}
    data["ignored"] = [name[:MAX_FIELD] for name in found.ignored]
    for part in found.bodies:
        _add_body(data, BODIES[part.kind], part)
    for wanted, sent_as, kind, content in found.attachments:
        files[name := namer.unique(wanted)] = content
        data["attachments"].append({"name": name, "sent_as": sent_as[:MAX_FIELD], "type": kind[:MAX_FIELD]})
    if found.damage:
        data["damage"] = f"The message cannot be read in full: {'; '.join(found.damage[:5])}."
    return data, files


def _add_body(data: dict[str, Any], field: str, part: Part) -> None:
    text = text_of(part.content(), part.parameter("charset")).replace("\r\n", "\n")
    whole = "\n".join(filter(None, [data[field], text]))
    data[field] = whole[:MAX_BODY]
    data["truncated"] |= len(whole) > MAX_BODY
