"""The tasks that attempts run in. They are reused, since starting one costs more than a small item does."""

import contextvars
from collections import deque
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup

from jobflow.engine.execute.attempt import Attempt
from jobflow.protocols.clock import Bell

_MOST_SPARES = 256


class AttemptTasks:
    """A pool of tasks that grows while attempts wait, so that none is held up by another."""

    def __init__(
        self, tasks: TaskGroup, run: Callable[[Attempt, anyio.CancelScope], Awaitable[None]]
    ) -> None:
        self._tasks = tasks
        self._run = run
        self._unstarted: deque[Attempt] = deque()
        self._spares: list[Bell] = []
        self._coming = 0  # tasks on their way to the queue; never 0 while it has attempts
        self._busy = 0

    def start(self, attempt: Attempt) -> None:
        self._unstarted.append(attempt)
        if not self._coming:
            self._summon(1)

    def _summon(self, count: int) -> None:
        self._coming += count
        for _ in range(count):
            if self._spares:
                self._spares.pop().ring()
            else:
                self._tasks.start_soon(self._work, name="jobflow attempts")

    async def _work(self) -> None:
        try:
            with anyio.CancelScope() as scope:  # one for all its attempts: it ends with the first that stops
                await self._take_attempts(scope)
        except anyio.get_cancelled_exc_class():
            # A handler that kept `asyncio.current_task()` may cancel it later. That must not end the engine.
            if self._tasks.cancel_scope.cancel_called:
                raise

    async def _take_attempts(self, scope: anyio.CancelScope) -> None:
        variables, bell = contextvars.copy_context(), Bell()
        while True:
            self._coming -= 1
            while self._unstarted:
                attempt = self._unstarted.popleft()
                self._busy += 1
                if self._unstarted and not self._coming:  # this one may wait, and the others must not
                    self._summon(min(self._busy, len(self._unstarted)))
                try:
                    await self._run(attempt, scope)
                finally:
                    self._busy -= 1
                if attempt.cause is not None or contextvars.copy_context() != variables:
                    return  # nothing of one item may reach the next
            if len(self._spares) >= _MOST_SPARES:
                return
            self._spares.append(bell)
            try:
                await bell.wait()
            except BaseException:
                self._withdraw(bell)
                raise

    def _withdraw(self, spare: Bell) -> None:
        if spare in self._spares:
            self._spares.remove(spare)
        elif not self._tasks.cancel_scope.cancel_called:  # it had just been summoned
            self._coming -= 1
            self._summon(1)
