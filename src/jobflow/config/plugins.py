"""What installed packages offer through entry points."""

import logging
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from jobflow.values.data import describe_error
from jobflow.values.errors import ConfigError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_log = logging.getLogger(__name__)

PREFIX = "jobflow."


class Plugin(NamedTuple):
    """One entry point, and the name of the installed distribution that offers it."""

    entry: "EntryPoint"
    distribution: str

    @property
    def package(self) -> str:
        return self.entry.value.replace(":", ".").partition(".")[0]

    def load(self) -> object:
        try:
            return self.entry.load()
        except (Exception, SystemExit) as error:
            raise ConfigError(f"{self} cannot be loaded: {describe_error(error)}") from error

    def __str__(self) -> str:
        return f"The plugin {self.distribution} ({self.entry.group}: {self.entry.name} = {self.entry.value})"


def scan() -> dict[str, dict[str, list[Plugin]]]:
    """The entry points by group, without its prefix, and name. It imports none of them."""
    from importlib.metadata import distributions

    found: dict[str, dict[str, list[Plugin]]] = defaultdict(dict)
    seen = set()
    # One at a time, since `entry_points()` fails altogether if any package's list is malformed.
    for distribution in distributions():
        try:
            entries = [entry for entry in distribution.entry_points if entry.group.startswith(PREFIX)]
        except (OSError, TypeError, ValueError) as error:
            _log.warning("The entry points of %s cannot be read: %s", distribution.name, error)
            continue
        if entries and (name := distribution.name) not in seen:  # a later copy on the path is shadowed
            seen.add(name)
            for entry in entries:
                found[entry.group.removeprefix(PREFIX)].setdefault(entry.name, []).append(Plugin(entry, name))
    return found


def choose(rivals: list[Plugin]) -> Plugin:
    """Pick among plugins of one name. A built-in one wins, and any other clash is an error."""
    rivals = [plugin for plugin in rivals if plugin.package == "jobflow"] or rivals
    if len({plugin.entry.value for plugin in rivals}) > 1:
        raise ConfigError(
            f"{rivals[0].entry.name!r} is offered by {' and '.join(sorted(p.distribution for p in rivals))}. "
            "Uninstall one, or put the one that you mean in a Registry."
        )
    return rivals[0]
