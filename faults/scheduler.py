"""Processes that share one real thread and one virtual clock, and run in an order that the seed decides.

Each process has an event loop of its own and a greenlet for each blocking call, so it can be paused or
killed at any instant, as a signal would.
"""

import asyncio
import contextvars
import heapq
import itertools
import traceback
from collections import deque
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial
from random import Random

from greenlet import getcurrent, greenlet

from jobflow.testing import use_environment

EPOCH = datetime(2030, 1, 1, tzinfo=UTC).timestamp()
#: More turns than this without time passing mean that something spins.
MAX_TURNS_AT_ONE_INSTANT = 50_000


class Violation(Exception):
    """A promise was broken. `kind` says which."""

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Scheduler:
    """Runs whatever can run, in random order, and moves time on when nothing can."""

    def __init__(self, random):
        self.random = random
        self.now = 0.0
        self.skipped = 0  # the seconds by which the wall clock has jumped
        self.processes = []
        self.trace = []
        self.violation = None
        self._timers = []
        self._order = itertools.count()

    def say(self, who, *words):
        self.trace.append((self.now, who, words))

    def fail(self, kind, detail):
        """End the run. It does not raise, since an engine would take that for an error to contain."""
        if self.violation is None:
            self.violation = Violation(kind, detail)
            self.say("VIOLATION", str(self.violation))

    def after(self, seconds, action):
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action))

    def run(self, until):
        turns = 0
        while self.violation is None and not until():
            runnable = [p for p in self.processes if (p.callbacks or p.threads) and not p.suspended]
            if not runnable:
                at, _, action = heapq.heappop(self._timers)
                self.now, turns = max(self.now, at), turns * (at < self.now + 1e-6)
                action()
            elif (turns := turns + 1) > MAX_TURNS_AT_ONE_INSTANT:
                self.fail("spin", f"{runnable[0].name} is busy, and no time passes")
            else:
                self.random.choice(runnable).take_turn()


class _Callback:
    """What asyncio calls a handle."""

    __slots__ = ("args", "context", "function")

    def __init__(self, function, args, context):
        self.function, self.args, self.context = function, args, context or contextvars.copy_context()

    def cancel(self):
        self.function = None

    def cancelled(self):
        return self.function is None


class Process(asyncio.AbstractEventLoop):
    """One host process: its event loop, its threads, and the `Environment` that jobflow sees."""

    def __init__(self, scheduler, name, main):
        self.scheduler, self.name = scheduler, name
        self.clock = Clock(self)
        self.urandom = Random(scheduler.random.getrandbits(64)).randbytes
        self.callbacks = deque()
        self.threads = []  # those that can go on
        self.suspended = self.dead = False
        self._kept = []  # a dead process's tasks and threads, or collecting them would run their clean-up
        with use_environment(self):
            self.context = contextvars.copy_context()
        self.task = self.create_task(main(self), context=self.context.copy())
        self.task.add_done_callback(self._report_crash)
        scheduler.processes.append(self)

    def _report_crash(self, task):
        if error := task.exception():
            self.scheduler.fail("bug", "".join(traceback.format_exception(error)))

    def take_turn(self):
        random = self.scheduler.random
        if self.threads and (not self.callbacks or random.random() < 0.5):
            self.threads.pop(random.randrange(len(self.threads))).switch()
            return
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(self.callbacks)):
                if self.suspended:
                    break
                callback = self.callbacks.popleft()
                if callback.function is not None:
                    callback.context.run(callback.function, *callback.args)
        finally:
            asyncio._set_running_loop(None)

    def pause(self, seconds):
        self.suspended = True
        self.scheduler.after(seconds, lambda: setattr(self, "suspended", self.dead))

    def kill(self):
        self.suspended = self.dead = True

    def block(self, seconds=0):
        """In a thread: let others run, for this long."""
        thread = getcurrent()
        if seconds:
            self.scheduler.after(seconds, partial(self.threads.append, thread))
        else:
            self.threads.append(thread)
        thread.parent.switch()

    # The `Environment`.

    def time_ns(self):
        return int(self.clock.time() * 1e9)

    async def run_blocking(self, function, *args):
        outcome = self.create_future()

        def work():
            if outcome.cancelled():
                return
            try:
                finish = partial(outcome.set_result, function(*args))
            except Exception as error:
                finish = partial(outcome.set_exception, error)
            if not outcome.cancelled():
                finish()

        thread = greenlet(work)
        thread.gr_context = contextvars.copy_context()
        self._kept.append(thread)
        self.threads.append(thread)
        return await outcome

    # The event loop.

    def time(self):
        return self.scheduler.now

    def call_soon(self, function, *args, context=None):
        self.callbacks.append(callback := _Callback(function, args, context))
        return callback

    call_soon_threadsafe = call_soon

    def call_later(self, delay, function, *args, context=None):
        callback = _Callback(function, args, context)
        self.scheduler.after(max(delay, 1e-6), partial(self.callbacks.append, callback))
        return callback

    def call_at(self, when, function, *args, context=None):
        return self.call_later(when - self.time(), function, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        self._kept.append(task := asyncio.Task(coroutine, loop=self, **options))
        return task

    def get_task_factory(self):
        return None

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self.scheduler.fail("bug", f"{self.name}: {context['message']} {context.get('exception')!r}")


class Clock:
    """A process's `Clock`. Routine waits are stretched, since idle polls are most of a run's cost."""

    ROUTINE = 2

    def __init__(self, process):
        self._process = process
        self.monotonic = process.time

    def time(self):
        return EPOCH + self._process.scheduler.skipped + self._process.scheduler.now

    def now(self):
        return datetime.fromtimestamp(self.time(), UTC)

    async def wait(self, seconds, bell=None, *, pace="exact"):
        if seconds is not None and pace == "routine":
            seconds = max(seconds, self.ROUTINE)
        if bell is None:
            return await (self._process.create_future() if seconds is None else asyncio.sleep(seconds))
        if seconds is None or bell.rung:
            return await bell.wait()
        timer = self._process.call_later(seconds, bell.ring)
        try:
            return await bell.wait()
        finally:
            timer.cancel()

    def working(self, patience):
        return nullcontext()
