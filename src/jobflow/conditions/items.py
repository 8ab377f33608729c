"""Waiting items as a condition."""

from collections.abc import Collection, Iterable, Mapping

import attrs

from jobflow.model.condition import Condition
from jobflow.model.context import Context
from jobflow.values import checks
from jobflow.values.checks import Named
from jobflow.values.data import Tag, check_tag
from jobflow.values.errors import ConfigError


def _job(value: str | Named | None) -> str | None:
    return None if value is None else checks.job_name(value)


def wanted_tags(tags: Mapping[str, Tag | Iterable[Tag]]) -> Mapping[str, Collection[Tag]]:
    wanted = {}
    for name, given in checks.instance(tags, "tags", Mapping, "{'status': 'scanned'}").items():
        values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not values:
            raise ConfigError(f"tags gives {name!r} no value, so nothing could match. Give it one or more.")
        for value in values:
            check_tag(name, value)
        wanted[name] = tuple(sorted(set(values), key=repr))
    return wanted


@attrs.frozen
class ItemAvailable(Condition):
    """A condition that holds while items are waiting and due. Items in a retry delay do not count.

        Job("scan", scan, stop=ItemAvailable("ocr", at_least=100))

    Settings:
        job: The job, or its name, whose items count while it is active. Default: all active jobs together.
        tags: Only items with these tags count. Each is a value, or a set of allowed values. Default: none.
        at_least: How many items there must be. Default: 1.
    """

    job: str | None = attrs.field(default=None, converter=_job)
    tags: Mapping[str, Collection[Tag]] = attrs.field(factory=dict, kw_only=True, converter=wanted_tags)
    at_least: int = attrs.field(default=1, kw_only=True)

    shared = True
    follows_items = True

    def __attrs_post_init__(self) -> None:
        checks.count(self.at_least, "at_least")

    async def holds(self, context: Context) -> bool:
        return await context.count_ready(self.job, self.tags, self.at_least) >= self.at_least

    def __hash__(self) -> int:
        return hash((self.job, frozenset(self.tags.items()), self.at_least))

    def __str__(self) -> str:
        subject = "an item" if self.at_least == 1 else f"at least {self.at_least} items"
        tags = " and ".join(f"{name} {' or '.join(map(repr, values))}" for name, values in self.tags.items())
        verb = "waits" if self.at_least == 1 else "wait"
        job = "any job" if self.job is None else repr(self.job)
        return f"{subject}{f' with {tags}' if tags else ''} {verb} for {job}"
