"""What is wrong on one engine, and what its pollers have left, as `status()` shows it."""

import logging

from jobflow.engine.shared.hooks import Hooks
from jobflow.engine.shared.logs import log_error
from jobflow.model.events import ProblemRaised, ProblemResolved
from jobflow.model.reports import PollReport, ReportedProblem
from jobflow.protocols.clock import Clock
from jobflow.values.data import storable
from jobflow.values.passwords import without_passwords


class Health:
    """Each problem has a job, or None, and a subject. A new message on a subject replaces the old."""

    def __init__(self, clock: Clock, hooks: Hooks) -> None:
        self._clock = clock
        self._hooks = hooks
        self._problems: dict[tuple[str | None, str], ReportedProblem] = {}
        self._polls: dict[str, PollReport] = {}

    @property
    def problems(self) -> list[ReportedProblem]:
        return list(self._problems.values())

    @property
    def polls(self) -> dict[str, PollReport]:
        return dict(self._polls)

    def report_problem(
        self, job: str | None, subject: str, message: str, error: BaseException | None = None
    ) -> None:
        """Show a problem until it is resolved. It is logged once."""
        message, earlier = storable(without_passwords(message), 2000), self._problems.get((job, subject))
        if earlier is None or earlier.message != message:
            # Names and errors are users' text, and must not be able to forge a line of the log.
            line = message if message.isprintable() else repr(message)
            log_error(logging.WARNING, error, "%s", line, job=job)
            self._hooks.emit(ProblemRaised(self._clock.now(), job, message))
            since = earlier.since if earlier else self._clock.time()
            self._problems[job, subject] = ReportedProblem(job, message, since)

    def resolve(self, job: str | None, subject: str) -> None:
        if problem := self._problems.pop((job, subject), None):
            self._hooks.emit(ProblemResolved(self._clock.now(), job, problem.message))

    def report_poll(self, job: str, report: PollReport | None) -> None:
        """None says that this engine no longer polls the job."""
        if report is None:
            self._polls.pop(job, None)
        else:
            self._polls[job] = report

    def forget(self, job: str) -> None:
        self._problems = {key: problem for key, problem in self._problems.items() if key[0] != job}
        self.report_poll(job, None)
