import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.flows import forever, nothing

from jobflow import Breaker, Client, ConfigError, Engine, Job, RetryPolicy, Snooze, blocking
from jobflow.otel import instrument


class Telemetry:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self._tracers, self._meters = TracerProvider(), MeterProvider([self._reader])
        self._tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self._tracers.get_tracer("host").start_as_current_span

    def watch(self, target):
        instrument(target, tracer_provider=self._tracers, meter_provider=self._meters)
        return target

    def spans(self, name):
        return [span for span in self._exporter.get_finished_spans() if span.name == name]

    def metric(self, name, field="value"):
        data = self._reader.get_metrics_data()
        return {
            " ".join(point.attributes.values()): getattr(point, field)
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            for point in metric.data.data_points
            if metric.name == name
        }


@pytest.fixture
def telemetry():
    return Telemetry()


def current_span():
    return trace.get_current_span().get_span_context().span_id


async def test_each_attempt_has_a_span_that_is_linked_to_the_submitter(telemetry, tmp_path, clock):
    def work(item):
        if item.attempt == 1:
            raise OSError("busy")
        return current_span()

    async with telemetry.watch(Client(tmp_path / "jobflow.db", clock=clock)) as client:
        with telemetry.span("request") as request:
            item = await client.submit("work")
        engine = telemetry.watch(Engine([Job("work", work)], store=tmp_path / "jobflow.db", clock=clock))
        with telemetry.span("startup"):
            await engine.drain(retries=True)
        first, second = telemetry.spans("process work")
        assert (await client.item(item)).data == second.context.span_id
    for number, span in enumerate([first, second], 1):
        assert [link.context.span_id for link in span.links] == [request.get_span_context().span_id]
        assert span.parent is None
        assert (span.attributes["jobflow.item.id"], span.attributes["jobflow.attempt"]) == (item.id, number)
    assert (first.status.description, first.events[0].name) == ("OSError: busy", "exception")
    assert second.status.is_ok


async def test_a_span_holds_no_password_that_an_error_quotes(telemetry):
    def connect(item):
        raise OSError(f"Cannot reach {item.data}") from ValueError(item.data)

    async with telemetry.watch(Engine([Job("connect", connect)], store=":memory:")) as engine:
        await engine.submit("connect", "postgresql://me:hunter2@db/x")
        await engine.drain()
    [span] = telemetry.spans("process connect")
    assert span.events[0].attributes["exception.message"] == "Cannot reach postgresql://me:***@db/x"
    assert "in connect" in span.events[0].attributes["exception.stacktrace"]
    assert "hunter2" not in span.to_json()


async def test_a_timeout_is_an_error_and_a_snooze_is_not(telemetry, clock):
    def later():
        raise Snooze("1h")

    jobs = [Job("hang", forever, timeout=5, retry=RetryPolicy(retries=0)), Job("later", later)]
    engine = telemetry.watch(Engine(jobs, store=":memory:", clock=clock))
    for job in jobs:
        await engine.submit(job)
    await engine.drain()
    [hung], [snoozed] = telemetry.spans("process hang"), telemetry.spans("process later")
    assert (hung.attributes["error.type"], hung.status.is_ok) == ("stopped", False)
    assert (snoozed.status.is_ok, snoozed.links) == (True, ())
    assert telemetry.metric("jobflow.attempts") == {"hang failed": 1, "later returned": 1}


async def test_metrics_give_the_backlog_the_waits_and_the_outcomes(telemetry, clock):
    async def work():
        await clock.sleep(20)

    await telemetry.watch(Engine([], store=":memory:")).drain()  # an earlier engine must not hide this one
    async with telemetry.watch(Engine([Job("work", work)], store=":memory:", clock=clock)) as engine:
        await engine.submit_many("work", range(3))
        await clock.advance(15)
        assert telemetry.metric("jobflow.backlog") == {"work": 2}
        assert telemetry.metric("jobflow.backlog.age") == {"work": 15}
        await clock.advance(45)
        assert telemetry.metric("jobflow.backlog") == telemetry.metric("jobflow.backlog.age") == {"work": 0}
    assert telemetry.metric("jobflow.attempts") == {"work done": 3}
    assert telemetry.metric("jobflow.wait", "sum") == {"work": 0 + 20 + 40}
    assert telemetry.metric("jobflow.duration", "sum") == {"work done": 60}
    assert telemetry.metric("jobflow.backlog") == {}


async def test_gauges_count_what_needs_a_person(telemetry, clock):
    jobs = [
        Job.manual("check"),
        Job("book", lambda: 1 / 0, breaker=Breaker(failures=1)),
        Job("read", lambda: 1 / 0, retry=RetryPolicy(retries=0)),
    ]
    async with telemetry.watch(Engine(jobs, store=":memory:", clock=clock)) as engine:
        for job in jobs:
            await engine.submit(job)
        await clock.advance(15)
        gauges = [telemetry.metric(f"jobflow.{name}") for name in ("held", "breakers.open", "failed")]
        assert [[job for job, value in gauge.items() if value] for gauge in gauges] == [
            [j.name] for j in jobs
        ]
        assert telemetry.metric("jobflow.problems") == telemetry.metric("jobflow.engines") == {"": 1}


def test_a_running_blocking_engine_and_a_thread_pool_are_traced_too(telemetry):
    with (
        ThreadPoolExecutor(1) as pool,
        blocking.Engine([Job("work", current_span, run_in=pool)], store=":memory:") as engine,
    ):
        telemetry.watch(engine)
        with telemetry.span("request") as request:
            item = engine.submit("work")
        engine.drain()
        [span] = telemetry.spans("process work")
        assert engine.item(item).data == span.context.span_id
    assert span.links[0].context.trace_id == request.get_span_context().trace_id
    assert telemetry.metric("jobflow.attempts") == {"work done": 1}


def test_a_second_instrumenting_and_a_wrong_object_are_refused(telemetry):
    engine = telemetry.watch(Engine([Job("work", nothing)], store=":memory:"))
    with pytest.raises(ConfigError, match="already instrumented"):
        telemetry.watch(engine)
    with pytest.raises(ConfigError, match="is not a Client"):
        telemetry.watch("jobflow.db")


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "jobflow.otel")
    with pytest.raises(ConfigError, match=r"jobflow-engine\[otel\]"):
        importlib.import_module("jobflow.otel")
