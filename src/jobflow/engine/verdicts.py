"""Asking conditions: once for all who want to know, and so that none can hold up another job."""

import math
from collections.abc import Hashable
from itertools import islice
from typing import Protocol

import anyio

from jobflow.core.clock import Bell
from jobflow.core.condition import Condition
from jobflow.core.data import describe_error
from jobflow.engine.context import JobContext
from jobflow.engine.station import Station

#: The seconds for which a lane waits for an answer before it goes on to its other jobs.
PATIENCE = 3
#: The seconds after which a condition that has not answered is abandoned and asked anew.
ABANDON_AFTER = 60
#: How many of the conditions that keep jobs waiting are asked again at one time. The rest take turns.
RECHECKS = 20


class UnansweredError(Exception):
    def __init__(self, leaf: Condition, why: str) -> None:
        super().__init__(f"its condition ({leaf}) {why}")
        self.leaf = leaf


class Watcher(Protocol):
    def invalidate(self) -> None: ...


class _Question:
    def __init__(self, leaf: Condition, context: JobContext) -> None:
        self.leaf = leaf
        self.context = context
        self.answer: bool | str = "has not been asked"  # text says why there is none
        self.round = -1
        self.good_until = -math.inf
        self.changes_at: float | None = None
        self.pending: list[Bell] | None = None  # while it is being asked, those who wait for it
        self.asked_at = 0.0
        self.slow = False
        self.scope = anyio.CancelScope()
        self.watchers: set[Watcher] = set()


class Verdicts:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._questions: dict[Hashable, _Question] = {}
        self._watching: dict[Watcher, set[_Question]] = {}
        self._polled: dict[
            _Question, None
        ] = {}  # watched, with no known time of change; longest unasked first
        self._timed: set[_Question] = set()
        self._bell = Bell()
        self.round = 0  # an answer serves all the lanes that decide at one time

    async def ask(self, leaf: Condition, context: JobContext, watcher: Watcher) -> bool:
        """The answer now. The watcher is told when it changes."""
        key = leaf if leaf.shared else (id(leaf), context)
        question = self._questions.get(key) or self._questions.setdefault(key, _Question(leaf, context))
        clock = self._station.clock
        if question.round != self.round and clock.monotonic() >= question.good_until:
            self._put(question)
        if question.pending is not None and not question.slow:
            question.pending.append(bell := Bell())
            await clock.wait(question.asked_at + PATIENCE - clock.monotonic(), bell)
            question.slow = question.pending is not None and bell in question.pending
        if question.slow and question.pending is not None and clock.monotonic() >= question.good_until:
            question.answer = f"hangs: it has not answered in {PATIENCE}s"
        self._watch(question, watcher)
        if isinstance(question.answer, str):
            raise UnansweredError(leaf, question.answer)
        return question.answer

    def _watch(self, question: _Question, watcher: Watcher) -> None:
        question.watchers.add(watcher)
        self._watching.setdefault(watcher, set()).add(question)
        self._file(question)

    def _file(self, question: _Question) -> None:
        if question.watchers and question.changes_at is None:
            self._timed.discard(question)
            self._polled.setdefault(question)
        elif question.watchers:
            self._polled.pop(question, None)
            self._timed.add(question)
            self._bell.ring()

    def forget(self, watcher: Watcher) -> None:
        for question in self._watching.pop(watcher, ()):
            question.watchers.discard(watcher)
            if not question.watchers:
                self._polled.pop(question, None)
                self._timed.discard(question)

    def _put(self, question: _Question) -> None:
        now = self._station.clock.monotonic()
        if question.pending is None:
            question.pending, question.asked_at, question.round = [], now, self.round
            question.scope = anyio.CancelScope()
            self._station.tasks.start_soon(self._evaluate, question)
        elif now - question.asked_at > ABANDON_AFTER:
            question.scope.cancel()

    async def _evaluate(self, question: _Question) -> None:
        clock, leaf = self._station.clock, question.leaf
        answer, changes_at = question.answer, None
        with question.scope:
            try:
                asked = clock.now()
                answer = bool(await leaf.holds(question.context))
                changes_at = leaf.changes_at(asked)
            except (Exception, SystemExit) as error:
                answer = f"raised {describe_error(error)}"
        took = clock.monotonic() - question.asked_at
        question.slow = took >= PATIENCE
        # A slow answer is kept for a while, or no lane would ever be there to hear it.
        reuse = max(leaf.reuse_for, 3 * took if question.slow and not question.scope.cancel_called else 0)
        question.good_until = clock.monotonic() + reuse if reuse else -math.inf
        question.changes_at = changes_at.timestamp() if changes_at else None
        if answer != question.answer:
            question.answer = answer
            for watcher in question.watchers:
                watcher.invalidate()
        for bell in question.pending or ():
            bell.ring()
        question.pending = None
        self._file(question)

    def recheck(self, *, items_only: bool = False) -> None:
        """Ask again about what is keeping jobs waiting, or could stop one that is working."""
        now = self._station.clock.monotonic()
        oldest = islice(self._polled, RECHECKS * 5 if items_only else None)
        due = (q for q in oldest if now >= q.good_until and (q.leaf.follows_items or not items_only))
        for question in list(islice(due, RECHECKS)):
            self._polled[question] = self._polled.pop(question)
            self._put(question)
        if self._timed and not items_only:
            self._bell.ring()  # the wall clock may have jumped

    async def follow_the_clock(self) -> None:
        now = self._station.clock.time()
        times = {question: question.changes_at or now for question in self._timed}
        for question, changes_at in times.items():
            if changes_at <= now + 1e-6:
                self._put(question)
        soonest = min((at for at in times.values() if at > now + 1e-6), default=None)
        await self._station.clock.wait(None if soonest is None else soonest - now, self._bell)

    def changes_at(self, leaf: Condition) -> float | None:
        question = self._questions.get(leaf) if leaf.shared else None
        return question.changes_at if question else None
