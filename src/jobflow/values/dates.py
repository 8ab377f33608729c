"""Sets of whole dates: a plain collection, or a calendar that works its dates out when asked."""

from collections.abc import Container, Iterable, MappingView
from datetime import date, datetime
from typing import Any, TypeAlias

from jobflow.values import calendar
from jobflow.values.data import to_json
from jobflow.values.errors import ConfigError

Dates: TypeAlias = Container[date] | Iterable[date | str]


def read_dates(dates: Dates) -> Container[date]:
    """Check and copy a plain collection. Any other container may work its dates out when asked: keep it."""
    if isinstance(dates, str | date):
        dates = [dates]
    is_plain = type(dates) in (dict, frozenset, list, set, tuple) or isinstance(dates, MappingView)
    if isinstance(dates, Container) and not is_plain:
        return dates
    if not isinstance(dates, Iterable):
        raise ConfigError(f"dates={dates!r} holds no dates. Use a set of dates or a holidays calendar.")
    return tuple(sorted(set(map(_read_date, dates))))


def _read_date(value: Any) -> date:
    day = calendar.date_or_instant(value, "dates") if isinstance(value, str) else value
    if isinstance(day, datetime) or not isinstance(day, date):
        raise ConfigError(f"dates holds {value!r}, which is not a whole date. Use date(2027, 12, 24).")
    return day


def dates_text(dates: Container[date]) -> str:
    """The dates in words, which do not depend on how much of a lazy calendar has been filled in."""
    if type(dates) is tuple:
        return calendar.format_dates(dates)
    if parts := getattr(dates, "holidays", None) if isinstance(dates, dict) else None:
        return " and ".join(map(dates_text, parts))  # a sum of holidays calendars
    if hasattr(dates, "subdiv"):  # a holidays calendar, whose own text lists the years asked for so far
        place = "-".join(filter(None, [type(dates).__name__, dates.subdiv]))
        kinds = calendar.format_list(sorted(getattr(dates, "categories", ())))
        moved = "" if getattr(dates, "observed", True) else " without observed days"
        return f"{place} {kinds} holidays{moved}"
    if type(dates).__str__ is not object.__str__:
        return str(dates)
    return f"the dates in {type(dates).__name__}"


def dates_identity(dates: Container[date]) -> object:
    """JSON values that name the dates. A calendar that fills itself lazily is named by its settings."""
    kind = type(dates)
    if type(dates) is tuple:
        return [day.isoformat() for day in dates]
    if isinstance(stated := getattr(dates, "identity", None), str):
        return stated
    if parts := getattr(dates, "holidays", None) if isinstance(dates, dict) else None:
        return sorted(map(dates_identity, parts), key=to_json)  # a sum of holidays calendars
    if hasattr(dates, "subdiv"):  # a holidays calendar
        code = getattr(dates, "country", None) or getattr(dates, "market", None)
        # That package has several classes for each place, such as DE and Germany.
        place = code if code and kind.__module__.startswith("holidays.") else kind.__name__
        categories = sorted(getattr(dates, "categories", ()))
        return [place, dates.subdiv, categories, bool(getattr(dates, "observed", True))]
    return kind.__name__ if kind.__str__ is object.__str__ else str(dates)
