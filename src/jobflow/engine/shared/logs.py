"""Logging users' errors."""

import logging
import traceback

from jobflow.display.characters import indented
from jobflow.values.data import describe_error
from jobflow.values.passwords import without_passwords

logger = logging.getLogger("jobflow.engine")


class MaskedError(Exception):
    """Stands for an error whose text has a password, for handlers that do not use a record's `exc_text`."""


def log_error(level: int, error: BaseException | None, message: str, *args: object, **fields: object) -> None:
    """Log with a traceback that has no password, and whose text cannot act on a terminal or forge a line."""
    if not logger.isEnabledFor(level):
        return
    path, line, function, _ = logger.findCaller(stacklevel=2)
    record = logger.makeRecord(logger.name, level, path, line, message, args, None, function, fields)
    if error is not None:
        text = "".join(traceback.format_exception(error))
        if (masked := without_passwords(text)) != text:
            error = MaskedError(describe_error(error)).with_traceback(error.__traceback__)
        record.exc_info, record.exc_text = (type(error), error, error.__traceback__), indented(masked)
    logger.handle(record)
