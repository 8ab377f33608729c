"""A backend for `django.tasks`, which Django has from 6.0 on. Each queue is a job, and each task an item."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus, signals
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import TaskResultDoesNotExist
from django.utils import timezone
from django.utils.json import normalize_json
from django.utils.module_loading import import_string

from jobflow.django.clients import get_client
from jobflow.model.item import Item
from jobflow.model.job import Job
from jobflow.model.outcomes import Pause, Snooze
from jobflow.model.retry import RetryPolicy
from jobflow.values.data import encode_data
from jobflow.values.errors import NotFoundError
from jobflow.values.passwords import masked_traceback
from jobflow.values.times import from_timestamp

#: The tag that has the class of an item's last error, which `item.error` gives only in words.
_ERROR_CLASS = "error_class"
_STATUSES = {
    "running": TaskResultStatus.RUNNING,
    "done": TaskResultStatus.SUCCESSFUL,
    "failed": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}


class JobflowBackend(BaseTaskBackend):
    """Its `OPTIONS` are the settings of each queue's `Job`."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    @property
    def jobflow_jobs(self) -> list[Job]:
        if not self.queues:
            raise ImproperlyConfigured(f"TASKS[{self.alias!r}] must name its QUEUES, since each is a job.")
        options: dict[str, Any] = {"concurrency": None, "retry": RetryPolicy(retries=0)} | self.options
        return [Job(self._job_name(queue), run_task, **options) for queue in sorted(self.queues)]

    def _job_name(self, queue: str) -> str:
        return f"tasks.{queue}" if self.alias == "default" else f"tasks.{self.alias}.{queue}"

    def enqueue(
        self, task: Task[Any, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TaskResult[Any, Any]:
        self.validate_task(task)
        at = task.run_after and task.run_after.astimezone(timezone.get_default_timezone())
        call: dict[str, Any] = {"task": task.module_path, "args": args, "kwargs": kwargs}
        call |= {"backend": self.alias, "queue": task.queue_name, "run_after": at and at.isoformat()}
        item = get_client().submit(
            self._job_name(task.queue_name),
            normalize_json(call),
            priority=int(task.priority),
            at=at,
            tags={"task": task.module_path},
        )
        signals.task_enqueued.send(type(self), task_result=(result := _result_of(item, task)))
        return result

    def get_result(self, result_id: str) -> TaskResult[Any, Any]:
        try:
            item = get_client().item(result_id)
        except NotFoundError:
            raise TaskResultDoesNotExist(result_id) from None
        if item.record.origin not in map(self._job_name, self.queues):
            raise TaskResultDoesNotExist(result_id)
        return _result_of(item, _task_of(item))


def run_task(item: Item) -> dict[str, Any]:
    """The handler of every queue."""
    task = _task_of(item)
    sender, result = type(task.get_backend()), _result_of(item, task)
    signals.task_started.send(sender, task_result=result)
    context: list[TaskContext[Any, Any]] = [TaskContext(task_result=result)] if task.takes_context else []
    try:
        value = normalize_json(task.call(*context, *result.args, **result.kwargs))
        encode_data(data := {**item.data, "result": value})
        if item.should_stop:  # so the result will not count
            raise TimeoutError("The task passed its timeout, or was told to stop.")
    except (Pause, Snooze):
        raise
    except Exception as error:
        item.tags[_ERROR_CLASS] = path = f"{type(error).__module__}.{type(error).__qualname__}"
        result.errors.append(TaskError(exception_class_path=path, traceback=masked_traceback(error)))
        signals.task_finished.send(sender, task_result=_ended(result, TaskResultStatus.FAILED))
        raise
    signals.task_finished.send(sender, task_result=_ended(result, TaskResultStatus.SUCCESSFUL, value))
    return data


def _task_of(item: Item) -> Task[Any, Any]:
    call = item.data
    task = import_string(call["task"])
    if not isinstance(task, Task):  # so that an item cannot name just any function
        raise TypeError(f"{call['task']!r} is not a task.")
    run_after = call["run_after"] and _for_django(datetime.fromisoformat(call["run_after"]))
    return task.using(
        priority=item.priority, queue_name=call["queue"], run_after=run_after, backend=call["backend"]
    )


def _result_of(item: Item, task: Task[Any, Any]) -> TaskResult[Any, Any]:
    attempts = [(each.station or "", each.started_at) for each in item.attempts]
    if item.state == "running":
        attempts.append((item.record.station or "", from_timestamp(item.record.started)))
    error_class = str(item.tags.get(_ERROR_CLASS, "jobflow.Fail"))
    traces = [each.traceback or each.error for each in item.attempts if each.error]
    result: TaskResult[Any, Any] = TaskResult(
        task=task,
        id=item.id,
        status=_STATUSES.get(item.state, TaskResultStatus.READY),
        enqueued_at=_for_django(item.created_at),
        started_at=_for_django(attempts[0][1]) if attempts else None,
        last_attempted_at=_for_django(attempts[-1][1]) if attempts else None,
        finished_at=_for_django(item.ended_at),
        args=item.data["args"],
        kwargs=item.data["kwargs"],
        backend=item.data["backend"],
        errors=[TaskError(exception_class_path=error_class, traceback=each) for each in traces[-1:]],
        worker_ids=[station for station, _ in attempts],
    )
    object.__setattr__(result, "_return_value", item.data.get("result"))
    return result


def _ended(
    result: TaskResult[Any, Any], status: TaskResultStatus, value: object = None
) -> TaskResult[Any, Any]:
    """Django's own backends change the frozen result in this way too."""
    for name, changed in {"status": status, "finished_at": timezone.now(), "_return_value": value}.items():
        object.__setattr__(result, name, changed)
    return result


def _for_django(instant: datetime | None) -> datetime | None:
    return instant if settings.USE_TZ or instant is None else timezone.make_naive(instant)
