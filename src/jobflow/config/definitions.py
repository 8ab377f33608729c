"""A job's definition: the table that a TOML file holds and that `define` stores."""

import json
import operator
import os
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any, NoReturn

from jobflow.config.credentials import find_credentials
from jobflow.config.forms import Setting, settings_of
from jobflow.config.making import Gap
from jobflow.config.problems import Place
from jobflow.config.reading import Placeholder, Reader, UnknownSchedule
from jobflow.config.registry import MANUAL, Kind, Registry
from jobflow.config.scalars import describe
from jobflow.config.writing import TOO_DEEP, Writer
from jobflow.model.found import Found
from jobflow.model.job import Job
from jobflow.model.poller import Poller
from jobflow.values.data import MAX_DATA_BYTES
from jobflow.values.errors import ConfigError

_IN_PYTHON = (
    " In Python that is {'env': 'NAME'}, inside settings that are given as dicts: poller={'folder': {...}}."
)


def make_definition(kind: str, settings: Mapping[str, Any], registry: Registry) -> dict[str, Any]:
    """The JSON form of a job, checked. Each of `Job`'s `settings` is a value, or in the plain form already.

    A relative path is made absolute, because the engines that read it have other working folders.
    """
    subject = f"The definition of a {kind!r} job"
    known = _job_settings()
    if registry.has_handler(kind) and (config := registry.find("handlers", kind).config):
        known["config"] = known["config"]._replace(hint=config)
    writer = Writer(registry)
    try:
        definition = {"kind": kind} | writer.settings(settings, known, ()) | {"kind": kind}
    except RecursionError:
        raise ConfigError(f"{subject} cannot be stored. {TOO_DEEP}") from None
    writer.problems.raise_any(subject)
    if len(json.dumps(definition)) > MAX_DATA_BYTES:
        raise ConfigError(f"{subject} is over the size limit of 1 MiB. Keep bulky data in a file.")

    reader = Reader(registry, base=os.getcwd(), stand_in=True)
    refuse_credentials(reader, definition, (), _IN_PYTHON)
    read_job(reader, _any_name_but(definition.get("on_error")), definition, ())
    reader.problems.raise_any(subject)
    for (*steps, last), path in reader.anchored.items():
        holder: Any = reduce(operator.getitem, steps, definition)  # type: ignore[arg-type]
        holder[last] = path
    return definition


def build_job(name: str, definition: Mapping[str, Any], registry: Registry, *, stand_in: bool = False) -> Job:
    """The job that a definition describes.

    With `stand_in`, only its outline is wanted: a handler kind or a variable that is not here is no error.
    """
    reader = Reader(registry, stand_in=stand_in)
    job = read_job(reader, name, dict(definition), ())
    reader.problems.raise_any(f"The job {name!r}")
    assert isinstance(job, Job)
    return job


def refuse_credentials(reader: Reader, table: object, place: Place, advice: str = "") -> None:
    for credential in find_credentials(table):
        reader.wrong((*place, *credential.place), credential.refusal + advice)
        reader.problems.hide((*place, *credential.place), credential.text)


def read_job(reader: Reader, name: str, table: dict[str, Any], place: Place) -> Job | Gap:
    kind = _kind(reader, table.get("kind"), (*place, "kind")) if "kind" in table else None
    settings = _job_settings()
    if kind is MANUAL:
        for setting in [
            setting
            for setting in table
            if setting in settings and setting not in ("kind", "then", "overdue", "formerly")
        ]:
            reader.wrong(
                (*place, setting),
                "A manual step runs nothing, so its only settings are then, overdue and formerly.",
            )
    values, places = reader.arguments(settings, {k: v for k, v in table.items() if k != "config"}, place)
    values.pop("kind", None)
    values["config"] = _config(reader, kind, table.get("config"), (*place, "config"))
    stand_ins = {"poller": _UnknownPoller(), "schedule": UnknownSchedule()}
    values |= {setting: value for setting, value in stand_ins.items() if values.get(setting) is Gap.UNKNOWN}

    build = partial(Job, name, kind.handler if kind else _not_here)
    known = {setting: value for setting, value in values.items() if value is not Gap.UNKNOWN}
    job: Job | Gap = reader.make(build, settings, known, places, place)
    if job is Gap.UNKNOWN:  # `Job` refused a placeholder such as "$TIMEOUT", so try without them
        known = {setting: value for setting, value in known.items() if not isinstance(value, Placeholder)}
        job = reader.make(build, settings, known, places, place)
    return job


def _job_settings() -> dict[str, Setting]:
    """The settings of `Job`, with the name of a kind in place of the handler."""
    settings = settings_of(Job)
    del settings["name"]
    return {"kind": settings.pop("handler")._replace(hint=str), **settings}


def _any_name_but(taken: object) -> str:
    """A name under which to check a definition. A job may not be its own `on_error`."""
    return "the job" if taken != "the job" else "this job"


def _kind(reader: Reader, name: object, place: Place) -> Kind | None:
    if isinstance(name, dict):
        reader.wrong(place, "A table is not allowed. Use the name of a handler kind.")
    if not isinstance(name, str) or (reader.stand_in and not reader.registry.has_handler(name)):
        return None
    try:
        kind: Kind = reader.registry.find("handlers", name)
    except ConfigError as error:
        reader.wrong(place, str(error))
        return None
    return kind


def _config(reader: Reader, kind: Kind | None, value: object, place: Place) -> Any:
    if kind is None or kind.config is None:
        # The table itself is never a reference: `env` is a likely name for a setting.
        return reader.read(value, dict if isinstance(value, dict) else Any, place)
    if not isinstance(value, dict | None):
        return reader.wrong(place, f"{describe(value)} is not allowed. Use a table.")
    return reader.instance(kind.config, value or {}, place)


def _not_here() -> NoReturn:
    raise ConfigError("This job is an outline: its kind is not registered here.")


class _UnknownPoller(Poller):
    """Stands for a poller that cannot be made here, because it needs a variable that is not set."""

    async def poll(self, context: object) -> Iterable[Found]:
        raise ConfigError("This job is an outline: its poller needs a variable that is not set here.")

    def __str__(self) -> str:
        return "where the engine's environment says"
