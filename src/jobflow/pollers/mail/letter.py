"""From a message's bytes to an item's data and files."""

import email.utils
import hashlib
import mimetypes
from datetime import UTC, datetime
from email.message import Message
from typing import Any, NamedTuple

from jobflow.files.patterns import Patterns
from jobflow.pollers.mail.mime import Parser, Part, UnreadableError, decoded, parse_headers, text_of
from jobflow.pollers.mail.names import Namer, safe_name
from jobflow.values.data import describe_error, encode_data

#: The characters of each body, and of each other text, that an item's data holds.
MAX_BODY, MAX_FIELD = 20_000, 1000

ORIGINAL = "message.eml"

_BODIES = {"text/plain": "text", "text/html": "html"}
# Newer Pythons give no address at all for `a@example.com <a@example.com>`, which is common.
_LENIENT = {"strict": False} if getattr(email.utils, "supports_strict_parsing", False) else {}


class Letter(NamedTuple):
    """A parsed message: the data for its item, and the content of its files by name."""

    data: dict[str, Any]
    files: dict[str, bytes]


def read_letter(raw: bytes, received: datetime | None, patterns: Patterns, *, original: bool) -> Letter:
    """A message that cannot be read gives a letter too: its one file is the message, and it says why."""
    facts = {"received": received and received.isoformat(), "sha256": hashlib.sha256(raw).hexdigest()}
    headers = _headers(Message())
    try:
        headers = _headers(parse_headers(raw))
        contents, files = _contents(raw, patterns, Namer(ORIGINAL) if original else Namer())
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
        "message_id": message.get("message-id", "")[:MAX_FIELD] or None,
        "in_reply_to": message.get("in-reply-to", "")[:MAX_FIELD] or None,
    }


def _addresses(message: Message, field: str) -> list[tuple[str, str]]:
    pairs = email.utils.getaddresses([message.get(field, "")], **_LENIENT)
    return [(name, address) for name, address in pairs if "@" in address]


def _date(text: str) -> str | None:
    try:
        sent = email.utils.parsedate_to_datetime(text)
        return sent.replace(tzinfo=sent.tzinfo or UTC).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        return None


def _no_contents() -> dict[str, Any]:
    return {"text": "", "html": "", "truncated": False, "attachments": [], "ignored": [], "damage": None}


def _contents(raw: bytes, patterns: Patterns, namer: Namer) -> tuple[dict[str, Any], dict[str, bytes]]:
    parser, data, files = Parser(), _no_contents(), {}
    for part, forwarded in parser.leaves(parser.parse(raw)):
        kind, given = part.get_content_type(), part.name
        if kind in _BODIES and not given and part.get_content_disposition() != "attachment":
            if not forwarded:
                _add_body(data, _BODIES[kind], part)
            continue
        name = safe_name(given) or f"attachment{_extension(kind)}"
        if not patterns.matches(name):
            data["ignored"].append(name[:MAX_FIELD])
            continue
        name = namer.unique(name)
        files[name] = part.exact_content()
        data["attachments"].append({"name": name, "sent_as": given[:MAX_FIELD], "type": kind[:MAX_FIELD]})
        if part.cut_off:
            data["damage"] = f"The message has no proper end, so {name!r} may be cut short."
    return data, files


def _add_body(data: dict[str, Any], field: str, part: Part) -> None:
    text = text_of(part.content(), part.get_content_charset()).replace("\r\n", "\n")
    whole = "\n".join(filter(None, [data[field], text]))
    data[field] = whole[:MAX_BODY]
    data["truncated"] |= len(whole) > MAX_BODY


def _extension(kind: str) -> str:
    # The standard library's first choice for application/xml is .xsl.
    return ".xml" if kind == "application/xml" else mimetypes.guess_extension(kind) or ""
