"""Asking conditions: in the background, once for all who want to know, and holding up no other job."""

import math
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import NamedTuple, Protocol

import anyio

from jobflow.engine.shared.guard import contained
from jobflow.engine.shared.runtime import Runtime
from jobflow.model.condition import Condition, answer_of
from jobflow.model.context import Context
from jobflow.protocols.clock import ROUNDING, Bell
from jobflow.values.data import describe_error

#: The seconds for which a lane waits for an answer before it goes on to its other jobs.
ANSWER_TIMEOUT = 3
#: A condition that takes longer than this many seconds is not waited for while it has a recent answer.
SLOW = 0.05
#: The seconds after which a condition that has not answered is abandoned and asked anew.
ABANDON_AFTER = 60
#: How many of the conditions that keep jobs waiting are asked again at one time. The rest take turns.
RECHECKS = 20


class PendingError(Exception):
    """The answer is on its way, and the watcher will be told."""


class UnansweredError(Exception):
    """A condition raised or hangs."""

    def __init__(self, leaf: Condition, why: str) -> None:
        super().__init__(f"its condition ({leaf}) {why}")
        self.leaf = leaf


class Watcher(Protocol):
    """A lane, which decides again when an answer that it used changes."""

    def reconsider(self) -> None: ...


class _NoAnswer(NamedTuple):
    """Stands for the answer of a condition that gave none."""

    why: str


_HANGS = _NoAnswer(f"hangs: it has not answered in {ANSWER_TIMEOUT}s")


class _Question:
    """One condition, its latest answer, and the lanes that want to know."""

    def __init__(self, leaf: Condition, context: Context) -> None:
        self.leaf = leaf
        self.context = context
        self.answer: bool | _NoAnswer = _NoAnswer("has not been asked")
        self.answer_round = -1  # when the asking began
        self.rests_until = -math.inf  # not asked again before this
        self.recent_until = -math.inf  # asked again, but not waited for, before this
        self.hangs = False
        self.changes_at: float | None = None
        self.asked_at: float | None = None  # while it is being asked
        self.scope = anyio.CancelScope()
        self.watchers: set[Watcher] = set()
        self.waiters: set[Watcher] = set()

    def settle(self, answer: bool | _NoAnswer) -> None:
        told = self.waiters if answer == self.answer else self.waiters | self.watchers
        self.answer, self.waiters = answer, set()
        for watcher in told:
            watcher.reconsider()


class ConditionCache:
    """The latest answer of each condition. Lanes read it, and never wait for a condition themselves."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._questions: dict[Hashable, _Question] = {}
        self._watching: dict[Watcher, set[_Question]] = {}
        self._polled: dict[_Question, None] = {}  # watched, no known time of change; longest unasked first
        self._timed: set[_Question] = set()
        self._open: set[_Question] = set()
        self._bell = Bell()
        self._soonest_change = math.inf
        self._last_tick = -math.inf
        self.round = 0  # an answer serves all the lanes that decide at one time

    def next_round(self) -> None:
        self.round += 1

    def answer(self, leaf: Condition, context: Context, watcher: Watcher, since: int, *, fresh: bool) -> bool:
        """An answer that was asked for in the round `since` or later. The watcher is told of a change.

        Unless it must be `fresh`, a slow condition's recent answer will do while it is asked again.
        """
        key = leaf if leaf.shared else (id(leaf), id(context))  # the question keeps both alive
        question = self._questions.get(key) or self._questions.setdefault(key, _Question(leaf, context))
        question.watchers.add(watcher)
        self._watching.setdefault(watcher, set()).add(question)
        self._file(question)
        now = self._runtime.clock.monotonic()
        if question.answer_round < since and now >= question.rests_until:
            self._ask(question)
            if not question.hangs and (fresh or now >= question.recent_until):
                question.waiters.add(watcher)
                raise PendingError
        if isinstance(question.answer, _NoAnswer):
            raise UnansweredError(leaf, question.answer.why)
        return question.answer

    def changes_at(self, leaf: Condition) -> float | None:
        question = self._questions.get(leaf) if leaf.shared else None
        return question.changes_at if question else None

    def forget(self, watcher: Watcher) -> None:
        for question in self._watching.pop(watcher, ()):
            question.watchers.discard(watcher)
            self._file(question)

    def _file(self, question: _Question) -> None:
        if question.watchers and question.changes_at is None:
            self._polled.setdefault(question)
        else:
            self._polled.pop(question, None)
        if question.watchers and question.changes_at is not None:
            self._timed.add(question)
            self._bell.ring()
        else:
            self._timed.discard(question)

    def _ask(self, question: _Question) -> None:
        if question.asked_at is None:
            question.asked_at, question.scope = self._runtime.clock.monotonic(), anyio.CancelScope()
            self._open.add(question)
            self._runtime.tasks.start_soon(self._evaluate, question, question.asked_at, self.round)

    async def _evaluate(self, question: _Question, asked_at: float, asked_in: int) -> None:
        clock, leaf = self._runtime.clock, question.leaf
        answer: bool | _NoAnswer = _HANGS
        changes_at, reuse = None, 0.0
        with question.scope:
            try:
                with contained():
                    asked = clock.now()
                    answer = await answer_of(leaf.holds, question.context, question.context)
                    change, reuse = leaf.changes_at(asked), float(leaf.reuse_for)
                    changes_at = change.timestamp() if change else None
            except Exception as error:
                answer = _NoAnswer(f"raised {describe_error(error)}")
                self._runtime.activity.user_error(error)
        now = clock.monotonic()
        question.asked_at, question.answer_round, question.hangs = None, asked_in, answer == _HANGS
        question.rests_until = now + reuse if reuse else -math.inf
        question.recent_until = now + max(1, 3 * (now - asked_at)) if now - asked_at > SLOW else -math.inf
        question.changes_at = changes_at
        self._open.remove(question)
        self._file(question)
        question.settle(answer)

    def _longest_unasked(self, *, items_only: bool) -> Iterator[_Question]:
        now = self._runtime.clock.monotonic()
        for question in islice(self._polled, RECHECKS * 5 if items_only else None):
            if now >= question.rests_until and (question.leaf.follows_items or not items_only):
                yield question

    def recheck(self, *, items_only: bool = False) -> None:
        """Ask again about what is keeping jobs waiting, or could stop one that is working."""
        for question in list(islice(self._longest_unasked(items_only=items_only), RECHECKS)):
            self._polled[question] = self._polled.pop(question)
            self._ask(question)

    def tick(self) -> None:
        now = self._runtime.clock.monotonic()
        for question in self._open:
            waited = now - (now if question.asked_at is None else question.asked_at)
            if waited > ABANDON_AFTER:
                question.scope.cancel()
            elif (
                waited >= ANSWER_TIMEOUT - ROUNDING
                and not question.hangs
                and (question.waiters or now >= question.recent_until)
            ):
                question.hangs = True
                question.settle(_HANGS)
        self.recheck()
        wall = self._runtime.clock.time()
        earlier, self._last_tick = self._last_tick, wall
        if wall < earlier:  # the wall clock was set back
            for question in self._timed:
                self._ask(question)
        elif self._timed and self._soonest_change <= wall:  # or forward
            self._bell.ring()

    async def follow_the_clock(self) -> None:
        clock = self._runtime.clock
        now, self._soonest_change = clock.time(), math.inf
        for question in self._timed:
            if (changes_at := question.changes_at or now) <= now + ROUNDING:
                self._ask(question)
            else:
                self._soonest_change = min(self._soonest_change, changes_at)
        await clock.wait(None if self._soonest_change == math.inf else self._soonest_change - now, self._bell)
