"""What the steps in the life of a file share: each works on a batch, and ends in a commit."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import anyio

from jobflow.model.filestore import FileContext
from jobflow.protocols.filesystem import FileSystem
from jobflow.protocols.store import STORE_RETRY, Note, Record, Transition
from jobflow.values.errors import FolderUnavailableError, StoreUnavailableError

T = TypeVar("T")
R = TypeVar("R")

_IN_FLIGHT = 8

#: What a step made of one record: the change to commit, the error that stopped it, or None if it must wait.
StepResult: TypeAlias = Transition | Exception | None


def for_each(values: Sequence[T], work: Callable[[T], R]) -> list[R | Exception]:
    """An error stays with its value. An outage ends the batch, since each further call would wait in vain."""
    results: list[R | Exception] = []
    for value in values:
        try:
            results.append(work(value))
        except (FolderUnavailableError, TimeoutError, ConnectionError) as error:
            return results + [error] * (len(values) - len(results))
        except Exception as error:
            results.append(error)
    return results


async def spread(
    context: FileContext, filesystem: FileSystem, values: Sequence[T], work: Callable[[T], R]
) -> list[R | Exception]:
    """`for_each`, off the event loop. A server gets several at a time, since most of a call is waiting."""
    if (shares := min(_IN_FLIGHT if filesystem.remote else 1, len(values))) == 1:
        return await context.run_sync(for_each, values, work)
    results: list[Any] = [None] * len(values)

    async def do(share: int) -> None:
        results[share::shares] = await context.run_sync(for_each, values[share::shares], work)

    async with anyio.create_task_group() as tasks:
        for share in range(shares):
            tasks.start_soon(do, share)
    return results


async def commit(context: FileContext, transitions: Sequence[Transition]) -> Sequence[Sequence[Note] | None]:
    """`Store.commit`, for as long as it takes. Files have been moved, and the store must hear of it."""
    while transitions:
        try:
            return await context.store.commit(transitions, context.clock.time())
        except StoreUnavailableError:
            await context.clock.wait(STORE_RETRY, pace="routine")
    return []


async def commit_steps(context: FileContext, steps: Sequence[StepResult]) -> list[Record | Exception | None]:
    """Give for each step its stored record, or its error, or None if it waits or was refused."""
    answers = iter(await commit(context, [step for step in steps if isinstance(step, Transition)]))
    results: list[Record | Exception | None] = []
    for step in steps:
        if not isinstance(step, Transition):
            results.append(step)
        else:
            results.append(None if next(answers) is None or not step.record else step.record.as_updated())
    return results
