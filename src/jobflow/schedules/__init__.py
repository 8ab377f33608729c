"""When a job looks for work. Combine schedules with `a | b`, `.between(...)` and `.skipping(...)`."""

from jobflow.display.runs import Runs
from jobflow.model.schedule import AnyOf, Between, Schedule, Skipping
from jobflow.schedules.cron import Cron
from jobflow.schedules.intervals import Every, Hourly
from jobflow.schedules.rrule import RRule
from jobflow.schedules.triggers import Always, Once, OnEvent
from jobflow.schedules.wall_clock import Daily, Monthly, Weekdays, Weekly, Yearly

__all__ = [
    "Always",
    "AnyOf",
    "Between",
    "Cron",
    "Daily",
    "Every",
    "Hourly",
    "Monthly",
    "OnEvent",
    "Once",
    "RRule",
    "Runs",
    "Schedule",
    "Skipping",
    "Weekdays",
    "Weekly",
    "Yearly",
]
