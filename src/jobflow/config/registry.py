"""The names that a file or a store may use, and what each stands for."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

import attrs

from jobflow.config import plugins
from jobflow.config.problems import abridged
from jobflow.model.condition import Condition
from jobflow.model.job import Handler, Job
from jobflow.model.poller import Poller
from jobflow.model.schedule import Schedule
from jobflow.protocols.store import Store
from jobflow.values import checks
from jobflow.values.errors import ConfigError, did_you_mean
from jobflow.values.models import check_model

Group: TypeAlias = Literal["handlers", "pollers", "conditions", "schedules", "stores", "objects"]

#: The base classes whose kinds are registered by name.
FAMILIES: Mapping[type, Group] = {Poller: "pollers", Condition: "conditions", Schedule: "schedules"}

#: Words that have a meaning of their own where a kind is named.
_RESERVED = {
    "pollers": ("object",),
    "conditions": ("object", "all", "any", "not"),
    "schedules": ("object", "any", "between", "skipping"),
}
_MOST_LISTED = 15


@attrs.frozen
class Kind:
    """A `handler` that stored jobs and TOML files may name.

    `config` is an attrs class, a dataclass, a `TypedDict` or a pydantic model. A job's `config` table is
    checked against it, and the handler gets an instance as `item.config`.
    """

    handler: Handler
    config: type | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        Job("kind", self.handler)  # refuses what no job could run
        check_model(self.config, "config")


#: The kind of `Job.manual`.
MANUAL = Kind(Job.manual("manual").handler)


@attrs.frozen(kw_only=True, eq=False, slots=False, repr=False)
class Registry:
    """What the host registers by name. Any other name is looked for among the entry points, when it is used.

    `pollers`, `conditions` and `schedules` hold classes, or functions that make one. `stores` maps a URL's
    scheme to a function of the URL. `objects` holds whatever else a setting may need and text cannot say:
    functions, exception classes, calendars, filesystems.
    """

    handlers: Mapping[str, Kind | Handler] = attrs.field(factory=dict)
    pollers: Mapping[str, Callable[..., Poller]] = attrs.field(factory=dict)
    conditions: Mapping[str, Callable[..., Condition]] = attrs.field(factory=dict)
    schedules: Mapping[str, Callable[..., Schedule]] = attrs.field(factory=dict)
    stores: Mapping[str, Callable[[str], Store]] = attrs.field(factory=dict)
    objects: Mapping[str, object] = attrs.field(factory=dict)

    def __attrs_post_init__(self) -> None:
        for group, given in attrs.asdict(self, recurse=False).items():
            for name, value in checks.instance(given, group, Mapping, "{'name': ...}").items():
                if checks.label(name, f"a name in {group}") in _RESERVED.get(group, ()):
                    raise ConfigError(f"{name!r} has a meaning of its own among {group}. Use another name.")
                try:
                    _checked(group, value)
                except ConfigError as error:
                    raise ConfigError(f"{group}[{name!r}] cannot be registered: {error}") from None
            object.__setattr__(self, group, MappingProxyType(dict(given)))

    @cached_property
    def _installed(self) -> dict[str, dict[str, list[plugins.Plugin]]]:
        return plugins.scan()

    def names(self, group: Group) -> list[str]:
        """The host's names and the installed ones. No plugin is imported."""
        return sorted({*getattr(self, group), *self._installed[group]})

    def has(self, group: Group, name: str) -> bool:
        return name in getattr(self, group) or name in self._installed[group]

    def has_handler(self, name: str) -> bool:
        return self.has("handlers", name)

    def find(self, group: Group, name: str) -> Any:
        """What a name stands for. A handler comes as a `Kind`."""
        if name in getattr(self, group):
            return _checked(group, getattr(self, group)[name])
        if name not in self._installed[group]:
            raise ConfigError(self._unknown(group, name))
        plugin = plugins.choose(self._installed[group][name])
        value = plugin.load()
        try:
            return _checked(group, value)
        except ConfigError as error:
            raise ConfigError(f"{plugin} cannot be used: {error}") from None

    def origin(self, group: Group, name: str) -> str:
        """Who registered a name, the host or a plugin, worded as the subject of an error message."""
        if name in getattr(self, group):
            return f"The host's {group}[{name!r}]"
        return str(plugins.choose(self._installed[group][name]))

    def name_of(self, group: Group, value: object) -> str | None:
        """A name that finds this value. Only the plugins of the value's own package are imported."""
        for name, registered in getattr(self, group).items():
            # A bound method is a new object at each access.
            if registered is value or (callable(value) and registered == value):
                return str(name)
        package = str(getattr(value, "__module__", "")).partition(".")[0]
        for name, rivals in self._installed[group].items():
            with suppress(ConfigError):
                if any(plugin.package == package for plugin in rivals) and self.find(group, name) is value:
                    return name
        return None

    def _unknown(self, group: Group, name: str) -> str:
        known = self.names(group)
        subject = "handler kind" if group == "handlers" else group.removesuffix("s")
        listed = (
            f"Use one of {', '.join(known)}, or register" if 0 < len(known) <= _MOST_LISTED else "Register"
        )
        fix = f" {listed} it with Registry({group}=...) or a {plugins.PREFIX}{group} entry point."
        if group != "objects" and not self._installed[group]:
            fix += " The built-in kinds are entry points too, and none was found: install jobflow-engine."
        nearest = did_you_mean(name.lower(), [*known, *_RESERVED.get(group, ())])
        return f"There is no {subject} named {abridged(name)!r}.{nearest or fix}"

    def __repr__(self) -> str:
        groups = attrs.asdict(self, recurse=False).items()
        return f"Registry({', '.join(f'{group}={list(given)}' for group, given in groups if given)})"


def _checked(group: str, value: Any) -> Any:
    if group == "objects" or (group == "handlers" and isinstance(value, Kind)):
        return value
    if not callable(value):
        wanted = "a function or a Kind" if group == "handlers" else "the class, or a function that makes one"
        raise ConfigError(f"it is a {type(value).__name__}. Give {wanted}.")
    return Kind(value) if group == "handlers" else value


Kinds: TypeAlias = Registry | Mapping[str, Kind | Handler] | None


def as_registry(kinds: Kinds) -> Registry:
    """Read a `kinds=` argument. A mapping is handlers."""
    if isinstance(kinds, Registry):
        return kinds
    example = "{'name': handler}, or a Registry"
    return Registry(handlers={} if kinds is None else checks.instance(kinds, "kinds", Mapping, example))
