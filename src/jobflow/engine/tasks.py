"""The tasks that attempts run in. They are reused, since starting one costs more than a small item does."""

import contextvars
from collections import deque
from collections.abc import Awaitable, Callable

from anyio.abc import TaskGroup

from jobflow.core.clock import Bell
from jobflow.engine.attempt import Attempt


class AttemptTasks:
    def __init__(self, tasks: TaskGroup, run: Callable[[Attempt], Awaitable[None]]) -> None:
        self._tasks = tasks
        self._run = run
        self._unstarted: deque[Attempt] = deque()
        self._spare: Bell | None = None
        self._coming = 0  # tasks on their way to the queue; never 0 while it has attempts
        self._busy = 0

    def start(self, attempt: Attempt) -> None:
        self._unstarted.append(attempt)
        if not self._coming:
            self._summon(1)

    def _summon(self, count: int) -> None:
        self._coming += count
        if self._spare is not None:
            self._spare.ring()
            self._spare, count = None, count - 1
        for _ in range(count):
            self._tasks.start_soon(self._work, name="jobflow attempts")

    async def _work(self) -> None:
        variables, bell = contextvars.copy_context(), Bell()
        while True:
            self._coming -= 1
            while self._unstarted:
                attempt = self._unstarted.popleft()
                self._busy += 1
                if self._unstarted and not self._coming:  # this one may wait, and the others must not
                    self._summon(min(self._busy, len(self._unstarted)))
                await self._run(attempt)
                self._busy -= 1
                if attempt.should_stop or contextvars.copy_context() != variables:
                    return  # nothing of one item may reach the next
            if self._spare is not None:
                return
            self._spare = bell
            await bell.wait()
