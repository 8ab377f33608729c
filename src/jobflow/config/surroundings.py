"""What a setting takes from outside: environment variables, relative paths and registered objects."""

import builtins
import json
import os
import re
from contextlib import suppress
from typing import Any

from jobflow.config.forms import Form
from jobflow.config.registry import Registry
from jobflow.model.outcomes import Retry
from jobflow.values.checks import is_error_class
from jobflow.values.errors import ConfigError, did_you_mean

#: In a retry policy's `delays`, marks a key as an error's code and not the name of its class.
CODE_PREFIX = "code:"
#: The storage options that name a file on this machine.
FILE_OPTIONS = ("ca_file", "key_filename", "known_hosts")

_URL = re.compile(r"\s*[a-z][\w+.-]+:[:/\\]", re.IGNORECASE)  # one letter would be a Windows drive


def variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ConfigError('env takes the name of a variable, with no $, as in { env = "SFTP_PASSWORD" }.')
    return name


def from_text(text: str, form: Form) -> object:
    """A variable's text, as a number or a flag where the setting takes those and no text."""
    if not form.takes_text and any(scalar in (bool, int, float) for scalar in form.scalars):
        with suppress(ValueError):
            if isinstance(value := json.loads(text.lower()), int | float):
                return value
    return text


def anchored(path: str, base: str | None) -> str:
    """A relative path as seen from `base`. A URL, an absolute path and `~` stay as they are."""
    if not path.strip():
        raise ConfigError("The path is empty. For the folder that paths are relative to, write '.'.")
    if re.search(r"[\x00-\x1f]", path):
        raise ConfigError(
            "The path has a control character. In TOML, put a path with backslashes in single quotes."
        )
    if base is None or _URL.match(path) or os.path.isabs(os.path.expanduser(path)):
        return path
    return os.path.normpath(os.path.join(base, path))


def plain_errors() -> dict[str, Any]:
    """The exception classes that need no registering."""
    return {name: cls for name, cls in vars(builtins).items() if is_error_class(cls)} | {"Retry": Retry}


def find_error(name: str, registry: Registry, other_fix: str = "") -> Any:
    plain = plain_errors()
    if name in plain and name not in registry.objects:
        return plain[name]
    if not registry.has("objects", name):
        raise ConfigError(
            f"There is no exception class named {name!r}. Register it with Registry(objects=...){other_fix}."
            + did_you_mean(name, [*plain, *registry.names("objects")])
        )
    if not is_error_class(found := registry.find("objects", name)):
        raise ConfigError(f"{name!r} is registered as a {type(found).__name__}, not as an exception class.")
    return found


def find_cause(key: str, registry: Registry) -> Any:
    """Read a key of `delays`: `429`, `"code:busy"` or `OSError`."""
    if re.fullmatch(r"-?[0-9]{1,18}", key):
        return int(key)
    if key.startswith(CODE_PREFIX):
        return key.removeprefix(CODE_PREFIX)
    return find_error(key, registry, f', or write "{CODE_PREFIX}{key}" if it is a code')


def find_function(name: str, registry: Registry) -> Any:
    if not callable(found := registry.find("objects", name)):
        raise ConfigError(f"{name!r} is registered as a {type(found).__name__}, not as a function.")
    return found
