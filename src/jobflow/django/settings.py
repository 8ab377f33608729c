"""The `JOBFLOW` setting."""

from typing import Any, NamedTuple

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS
from django.utils.module_loading import import_string

from jobflow.model.job import Job
from jobflow.model.lane import Lane
from jobflow.values.errors import did_you_mean


class Tests:
    """While there is a test database, the temporary folder that stands in for the project's own `FILES`."""

    files: str = ""
    real_files: object = None


tests = Tests()


class Settings(NamedTuple):
    """The keys of `JOBFLOW`, with their defaults."""

    JOBS: Any = ()  # jobs and lanes, or the dotted paths of those, of lists or of functions that give them
    DATABASE: str = DEFAULT_DB_ALIAS
    SCHEMA: str = "jobflow"
    FILES: Any = None
    ENGINE: dict[str, Any] = {}  # noqa: RUF012

    @classmethod
    def read(cls) -> "Settings":
        given = getattr(settings, "JOBFLOW", {})
        for key in given.keys() - set(cls._fields):
            advice = did_you_mean(str(key).upper(), cls._fields) or f" Use {', '.join(cls._fields)}."
            raise ImproperlyConfigured(f"JOBFLOW has no key {key!r}.{advice}")
        read = cls(**given)
        if read.DATABASE not in settings.DATABASES:
            raise ImproperlyConfigured(
                f"JOBFLOW['DATABASE'] is {read.DATABASE!r}, which is not in DATABASES."
            )
        return read._replace(FILES=tests.files) if tests.files and tests.real_files == read.FILES else read

    def jobs(self) -> list[Job | Lane]:
        """With one for each queue of a `django.tasks` backend of ours."""
        return [*_jobs_in(self.JOBS), *_task_jobs()]


def _jobs_in(value: object) -> list[Job | Lane]:
    if isinstance(value, Job | Lane):
        return [value]
    if isinstance(value, str):
        return _jobs_in(import_string(value))
    if isinstance(value, list | tuple):
        return [job for each in value for job in _jobs_in(each)]
    if callable(value):
        return _jobs_in(value())
    raise ImproperlyConfigured(
        f"JOBFLOW['JOBS'] leads to a {type(value).__name__}. Name a list of jobs, as in 'invoices.jobs.JOBS'."
    )


def _task_jobs() -> list[Job]:
    if django.VERSION < (6,):
        return []
    from django.tasks import task_backends

    return [job for each in task_backends.all() for job in getattr(each, "jobflow_jobs", ())]
