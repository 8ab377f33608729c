"""How a case is described: rows that each compare a figure of one side with another's, or with a limit."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import attrs

COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


@attrs.frozen(eq=False)
class Side:
    """A trial and its settings. Of the `choices`, those that give the best figure are used."""

    label: str
    trial: str
    settings: dict[str, Any]
    choices: Sequence[dict[str, Any]] = attrs.field(default=(), kw_only=True)
    slow_disk: bool = attrs.field(default=False, kw_only=True)
    postgres: bool = attrs.field(default=False, kw_only=True)

    def on_slow_disk(self, **settings: Any) -> "Side":
        return attrs.evolve(self, slow_disk=True, settings=self.settings | settings)


@attrs.frozen
class Row:
    """A `target`, such as `">= 2"`, is for the ratio of two sides, or for the figure of a lone one."""

    work: str
    figure: str
    unit: str
    side: Side
    beside: Side | None = None
    target: str | None = attrs.field(default=None, kw_only=True)

    @property
    def sides(self) -> list[Side]:
        return [self.side, self.beside] if self.beside else [self.side]

    @property
    def more_is_better(self) -> bool:
        return self.figure == "per_second"

    def meets(self, value: float) -> bool:
        sign, limit = self.target.split()
        return COMPARISONS[sign](value, float(limit))


def combinations(**values: Sequence[Any]) -> list[dict[str, Any]]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
