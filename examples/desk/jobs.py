"""The page of jobs, and its buttons."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from .login import User
from .pages import Jobflow, go_to, page

router = APIRouter()
JobName = Annotated[str, Form()]  # not in the path, since a name may have slashes


@router.get("/")
async def show_jobs(request: Request, client: Jobflow, user: User) -> Response:
    status = await client.status()
    jobs = [job for job in status.jobs.values() if job.source != "system"]
    return page(request, "jobs.html", user=user, status=status, jobs=jobs)


@router.post("/jobs/run")
async def run_now(job: JobName, client: Jobflow) -> Response:
    item = await client.run_now(job)
    return go_to(f"/items/{item.id}") if item else go_to("/", did="poll")


@router.post("/jobs/state")
async def set_state(
    job: JobName,
    state: Annotated[Literal["hold", "active"], Form()],  # the other states cannot be undone
    client: Jobflow,
) -> Response:
    await client.set_state(job, state)
    return go_to("/")


@router.post("/jobs/unlock")
async def unlock(job: JobName, client: Jobflow, user: User) -> Response:
    return go_to("/", did="unlock", count=await client.unlock(job, by=user))


@router.post("/jobs/next")
async def take_next(job: JobName, client: Jobflow, user: User) -> Response:
    # A clerk who clicks twice, or who closed the tab, gets the same item again instead of a second one.
    known = (await client.status()).jobs.get(job)
    for lock in known.locks if known else ():
        if (lock.what, lock.holder) == ("claim", user):
            return go_to(f"/items/{lock.item_id}")
    item = await client.claim(job, by=user)
    return go_to(f"/items/{item.id}") if item else go_to("/", did="find nothing")
