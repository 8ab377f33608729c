"""The jobs' conditions, with stand-ins for the parts that would ask the real world."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, cast

import attrs

from jobflow.conditions import During, FileAvailable, ItemAvailable
from jobflow.files.names import leaf, parent
from jobflow.files.view import views_of
from jobflow.model.condition import AllOf, AnyOf, Condition, Not, answer_of
from jobflow.model.context import Context
from jobflow.testing.simulation.plan import Plan
from jobflow.values import checks
from jobflow.values.errors import ConfigError, did_you_mean

#: The tag that says which of a job's streams an item came in.
STREAM_TAG = "jobflow.stream"


class _Inline:
    """A context that makes blocking calls on the loop, where their order is the same in every run."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def run_sync(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


@attrs.frozen(eq=False)
class _StandIn(Condition):
    """An assumed answer in place of a real condition, which prints as that condition does."""

    text: str
    answer: Condition | bool

    @property
    def _leaves(self) -> Sequence[Condition]:
        return () if isinstance(self.answer, bool) else list(self.answer.leaves())

    @property
    def shared(self) -> bool:
        return all(part.shared for part in self._leaves)

    @property
    def follows_items(self) -> bool:
        return any(part.follows_items for part in self._leaves)

    @property
    def reuse_for(self) -> float:
        return min((part.reuse_for for part in self._leaves), default=0)

    async def holds(self, context: Context) -> bool:
        if isinstance(self.answer, bool):
            return self.answer
        inline = cast(Context, _Inline(context))
        return await answer_of(self.answer.holds, inline, inline)

    def changes_at(self, now: datetime) -> datetime | None:
        times = [part.changes_at(now) for part in self._leaves]
        return min(filter(None, times), default=None) if all(times) else None

    def __str__(self) -> str:
        return self.text


class Conditions:
    """Rebuilds the jobs' conditions for a simulation, with assumed answers in place of real checks."""

    def __init__(self, plan: Plan, assume: Mapping[Any, bool | Condition] | None) -> None:
        self._plan = plan
        self._views = views_of(plan.jobs.values())
        self._assumed = checks.instance(assume or {}, "assume", Mapping, "{'erp_is_up': True}")
        self._stand_ins: list[tuple[Condition, Condition]] = []
        self.need_asking = False  # whether an answer may change at a time that nothing announces

        parts = [c for job in plan.jobs.values() for c in (job.start, job.stop) if c is not None]
        leaves = [each for part in parts for each in part.leaves()]
        for key, answer in self._assumed.items():
            if not any(key == each or key == str(each) for each in leaves):
                hint = did_you_mean(str(key), map(str, leaves))
                raise ConfigError(f"assume names {str(key)!r}, which is no single condition of a job.{hint}")
            if not isinstance(answer, bool | Condition):
                raise ConfigError(f"assume gives {str(key)!r} {answer!r}. Use True, False or a condition.")

    def simulated(self, condition: Condition | None, job: str) -> Condition | None:
        return None if condition is None else self._rebuilt(condition, job)

    def _rebuilt(self, condition: Condition, job: str) -> Condition:
        if isinstance(condition, Not):
            return Not(self._rebuilt(condition.part, job))
        if isinstance(condition, AllOf | AnyOf):
            return type(condition)(self._rebuilt(part, job) for part in condition.parts)
        # Equal conditions share one stand-in, as they share one answer.
        stand_in = next((made for real, made in self._stand_ins if real == condition), None)
        if stand_in is None:
            self._stand_ins.append((condition, stand_in := self._stand_in(condition, job)))
        return stand_in

    def _stand_in(self, condition: Condition, job: str) -> Condition:
        for key, answer in self._assumed.items():
            if key == condition or key == str(condition):
                self.need_asking |= isinstance(answer, Condition) and not all(map(_is_pure, answer.leaves()))
                return _StandIn(str(condition), answer)
        if _is_pure(condition):
            return condition
        if type(condition) is FileAvailable and condition.takers(self._views):
            return _StandIn(str(condition), self._following_items(condition))
        raise ConfigError(
            f"The condition '{condition}' of {job!r} asks the real world, which a simulation leaves alone. "
            f"Say what it answers: assume={{{str(condition)!r}: True}}, or False, or another condition."
        )

    def _following_items(self, condition: FileAvailable) -> Condition | bool:
        excluded, parts = condition.view.excluded(self._views.values()), []
        for job, view in condition.takers(self._views).items():
            if condition.sees_all_of(view):
                parts.append(ItemAvailable(job))
                continue
            seen = []
            for number, stream in enumerate(self._plan.arrivals.get(job, ())):
                if stream.file is None:
                    raise ConfigError(
                        f"The condition '{condition}' sees only some of the files of {job!r}. "
                        "Name the files of each of its streams: Arrivals('10/h', file='scan.pdf')."
                    )
                folder = view.root.joined(parent(stream.file))
                if condition.view.patterns.matches(leaf(stream.file)) and condition.view.reaches(
                    folder, excluded
                ):
                    seen.append(f"{job}/{number}")
            if seen:
                parts.append(ItemAvailable(job, tags={STREAM_TAG: seen}))
        return AnyOf(parts) if parts else False


def _is_pure(condition: Condition) -> bool:
    """Whether it reads only the clock or the store. A subclass might read anything."""
    return type(condition) in (During, ItemAvailable)
