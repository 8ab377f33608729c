"""OpenTelemetry traces and metrics, with the extra `otel`."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any, Protocol

from jobflow.values.errors import ConfigError, StoreUnavailableError, missing_extra

try:
    from opentelemetry import metrics, trace
except ImportError:
    raise missing_extra("otel", "jobflow.otel") from None

from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from jobflow.client.client import Client
from jobflow.client.overview import Overview, read_overview
from jobflow.client.status import problems_in
from jobflow.engine import Engine
from jobflow.engine.shared.hooks import CallNext, Monitor
from jobflow.model import events
from jobflow.model.item import Item
from jobflow.model.outcomes import Pause, Snooze
from jobflow.values import checks
from jobflow.values.data import describe_error
from jobflow.values.passwords import masked_traceback

__all__ = ["instrument"]

#: The seconds between counts of the backlog.
BACKLOG_INTERVAL = 15

_SECONDS = (0.01, 0.05, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)
_PROPAGATOR = TraceContextTextMapPropagator()
# A meter keeps only the first callback that it is given for a gauge, so each engine needs its own meter.
_engine_numbers = count(1)


class _Blocking(Protocol):
    """An engine or client from `jobflow.blocking`, which wraps an async one."""

    @property
    def asynchronous(self) -> Client: ...


def instrument(
    engine_or_client: Client | _Blocking,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Have submits remember their trace. An engine also makes a span for each attempt, and keeps metrics.

    The providers default to the global ones.
    """
    given: Any = engine_or_client  # a blocking one has the same methods
    target = getattr(given, "asynchronous", given)
    checks.instance(target, "engine_or_client", Client, "Engine(jobs, store='jobflow.db')")
    given.trace_with(_current_trace)
    if isinstance(target, Engine):
        if any(isinstance(subscriber, _Metrics) for subscriber in target._hooks.subscribers):
            raise ConfigError("This engine is already instrumented. A second time would count all twice.")
        number = {"jobflow.engine": next(_engine_numbers)}
        meter = (meter_provider or metrics.get_meter_provider()).get_meter("jobflow", attributes=number)
        given.add_middleware(_Spans(trace.get_tracer("jobflow", tracer_provider=tracer_provider)))
        given.subscribe(_Metrics(meter, target))


def _current_trace() -> str | None:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers)
    return headers.get("traceparent")


class _Spans:
    """Middleware that makes a span for each attempt, linked to the trace of whoever submitted the item."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    async def __call__(self, item: Item, call_next: CallNext) -> Any:
        stored = _PROPAGATOR.extract({"traceparent": item.trace or ""}, Context())
        submitter = trace.get_current_span(stored).get_span_context()
        with self._tracer.start_as_current_span(
            f"process {item.job}",
            Context(),  # a trace of its own, whatever span was current when the engine started
            trace.SpanKind.CONSUMER,
            {"jobflow.job": item.job, "jobflow.item.id": item.id, "jobflow.attempt": item.attempt},
            [trace.Link(submitter)] if submitter.is_valid else [],
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                return await call_next(item)
            except (Snooze, Pause):
                raise
            except BaseException as error:
                if not item.should_stop:
                    span.record_exception(error, _masked(error))
                    span.set_attribute("error.type", type(error).__name__)
                    span.set_status(trace.StatusCode.ERROR, describe_error(error))
                raise
            finally:
                if item.should_stop:
                    span.set_attribute("error.type", "stopped")
                    span.set_status(trace.StatusCode.ERROR, "It timed out or was told to stop.")


def _masked(error: BaseException) -> dict[str, str]:
    """These replace the attributes of an exception's event that may quote a password."""
    message = describe_error(error).partition(": ")[2]
    return {"exception.message": message, "exception.stacktrace": masked_traceback(error)}


def _backlog(overview: Overview, job: str) -> float:
    return overview.due(job) + overview.behind(job)


def _age(overview: Overview, job: str) -> float:
    return max(0, overview.now - (overview.oldest_due(job) or overview.now))


def _is_open(overview: Overview, job: str) -> float:
    return int(job in overview.gates and overview.gates[job].opened_at is not None)


#: By name: the unit, the description, and the value for one job.
_JOB_GAUGES: dict[str, tuple[str, str, Callable[[Overview, str], float]]] = {
    "backlog": ("{item}", "Items waiting and due", _backlog),
    "backlog.age": ("s", "The longest of those waits", _age),
    "held": ("{item}", "Items that wait for a person", lambda overview, job: overview.count(job, "held")),
    "failed": ("{item}", "Items that have failed", lambda overview, job: overview.count(job, "failed")),
    "breakers.open": ("{breaker}", "Whether the breaker is open", _is_open),
}
_GAUGES: dict[str, tuple[str, str, Callable[[Overview], float]]] = {
    "problems": ("{problem}", "Problems in status()", lambda overview: len(list(problems_in(overview)))),
    "engines": ("{engine}", "Engines that are alive", lambda overview: len(overview.reports)),
}


class _Metrics(Monitor):
    """A subscriber that turns an engine's events into metrics, and counts the backlog at intervals."""

    def __init__(self, meter: metrics.Meter, engine: Engine) -> None:
        self._session = engine._session
        self._overview: Overview | None = None
        self._outcomes = meter.create_counter("jobflow.attempts", "{attempt}", "Attempts that ended")
        self._dropped = meter.create_counter("jobflow.events.dropped", "{event}", "Events missing from these")
        self._waits = meter.create_histogram(
            "jobflow.wait", "s", "From being due to starting", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self._durations = meter.create_histogram(
            "jobflow.duration",
            "s",
            "From starting to being recorded",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        for name, (unit, description, of_job) in _JOB_GAUGES.items():
            meter.create_observable_gauge(
                f"jobflow.{name}", [partial(self._by_job, of_job)], unit, description
            )
        for name, (unit, description, of_all) in _GAUGES.items():
            meter.create_observable_gauge(
                f"jobflow.{name}", [partial(self._overall, of_all)], unit, description
            )

    async def __call__(self, event: events.Event) -> None:
        match event:
            case events.AttemptStarted(item=item):
                self._waits.record(
                    max(0, (event.at - item.due_at).total_seconds()), {"jobflow.job": item.job}
                )
            case events.AttemptEnded():
                outcome = type(event).__name__.removeprefix("Item").lower()
                labels = {"jobflow.job": event.job, "jobflow.outcome": outcome}
                self._outcomes.add(1, labels)
                self._durations.record(max(0, (event.at - event.started_at).total_seconds()), labels)
            case events.EventsDropped():
                self._dropped.add(event.count)

    async def run(self) -> None:
        """Count ahead of time: a gauge's callback may run on the event loop, and cannot wait."""
        try:
            while True:
                try:
                    self._overview = await read_overview(self._session, idle_jobs=False)
                except StoreUnavailableError:
                    self._overview = None
                await self._session.clock.wait(BACKLOG_INTERVAL, pace="routine")
        finally:
            self._overview = None

    def _by_job(self, value: Callable[[Overview, str], float], _: object) -> Iterable[metrics.Observation]:
        if (overview := self._overview) is not None:
            for job in {**overview.entries, **overview.tallies}:
                yield metrics.Observation(value(overview, job), {"jobflow.job": job})

    def _overall(self, value: Callable[[Overview], float], _: object) -> Iterable[metrics.Observation]:
        return [] if (overview := self._overview) is None else [metrics.Observation(value(overview))]
