"""Rates, such as "10/s"."""

import re
from functools import lru_cache
from typing import NamedTuple

from jobflow.values.errors import ConfigError
from jobflow.values.times import duration


class Rate(NamedTuple):
    """So many in a span of seconds."""

    number: float
    span: float


@lru_cache(maxsize=256)
def _parsed(text: str) -> Rate | None:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:/|per) *(\d.*|[A-Za-z]+)", text, re.IGNORECASE):
        span = match[2] if match[2][0].isdigit() else f"1{match[2]}"
        try:
            return Rate(float(match[1]), duration(span, positive=True).total_seconds())
        except ConfigError:
            pass
    return None


def rate_of(text: object) -> Rate:
    if not (isinstance(text, str) and len(text) < 100 and (rate := _parsed(text.strip()))):
        message = f"rate={text!r} is not a rate. Use a number and a time: '400/h', '2/s' or '1/5m'."
        raise ConfigError(message, setting="rate")
    return rate
