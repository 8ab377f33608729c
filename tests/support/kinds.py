"""A registry for the tests of configuration, and a look at what its errors say."""

from contextlib import nullcontext

import pytest

from jobflow import ConfigError, Registry


class Declined(Exception):
    pass


def read(item):
    return item.config


def rows():
    return [{"id": 1}]


def is_busy():
    return False


def connect():
    return nullcontext()


OBJECTS = {"rows": rows, "is_busy": is_busy, "connect": connect, "Declined": Declined}
KINDS = Registry(handlers={"read": read}, objects=OBJECTS)


def errors_of(function, *args, **kwargs):
    """The messages of a ConfigError that lists several, by place."""
    with pytest.raises(ConfigError) as caught:
        function(*args, **kwargs)
    lines = str(caught.value).split("\n  ")[1:]
    errors = dict(line.split(": ", 1) for line in lines)
    assert len(errors) == len(lines), lines
    return errors
