"""Searching, one item's page, and what clerks and operators do to items."""

from typing import Annotated

import anyio.to_thread
from fastapi import APIRouter, HTTPException, Query, Request, Response

from jobflow import State

from .files import files_of, first_pdf
from .forms import Search, corrected, fields_of, version_of
from .jobs import take_next
from .login import User
from .pages import Jobflow, go_to, page

router = APIRouter(prefix="/items")
PAGE = 50


@router.get("")
async def find(search: Annotated[Search, Query()], request: Request, client: Jobflow, user: User) -> Response:
    filters = search.filters()
    after = await client.item(search.after) if search.after else None
    found = await client.items(limit=PAGE + 1, newest_first=True, after=after, **filters)
    total: int | None = len(found)
    if len(found) > PAGE or after:  # counting by file name would read every item that might match
        total = None if search.file else await client.count(**filters)
    return page(
        request,
        "items.html",
        user=user,
        search=search,
        items=found[:PAGE],
        more=len(found) > PAGE,
        total=total,
        jobs=[job.name for job in (await client.status()).jobs.values() if job.source != "system"],
        states=list(State),
    )


@router.post("/retry")
async def retry_all(search: Annotated[Search, Query()], client: Jobflow, user: User) -> Response:
    if search.state != "failed":
        raise HTTPException(422, "Only failed items are retried together. Search for those first.")
    count = await client.retry_all(by=user, **search.filters())
    return go_to("/items", **search.query(), did="retry", count=count)


@router.get("/{item_id}")
async def show_item(item_id: str, request: Request, client: Jobflow, user: User) -> Response:
    item = await client.item(item_id)
    return page(
        request,
        "item.html",
        user=user,
        item=item,
        explanation=await client.explain(item),
        fields=fields_of(item),
        version=version_of(item),
        files=files_of(item),
        pdf=await anyio.to_thread.run_sync(first_pdf, item),
    )


@router.post("/{item_id}/claim")
async def claim(item_id: str, client: Jobflow, user: User) -> Response:
    item = await client.extend_claim(item_id, by=user)  # which also takes an item that nobody has
    return go_to(f"/items/{item.id}")


@router.post("/{item_id}/unclaim")
async def give_back(item_id: str, client: Jobflow, user: User) -> Response:
    await client.unclaim(item_id, by=user)
    return go_to("/", did="give back")


@router.post("/{item_id}/release")
async def release(item_id: str, request: Request, client: Jobflow, user: User) -> Response:
    async with request.form(max_files=0) as form:
        item = await client.item(item_id)
        await client.release(
            item, data=corrected(item, form), by=user, reason=str(form.get("why", "")) or None
        )
    return await take_next(item.job, client, user) if "next" in form else go_to(f"/items/{item.id}")


@router.post("/{item_id}/retry")
async def retry(item_id: str, request: Request, client: Jobflow, user: User) -> Response:
    async with request.form(max_files=0) as form:
        item = await client.item(item_id)
        await client.retry(item, data=corrected(item, form), by=user, reason=str(form.get("why", "")) or None)
    return go_to(f"/items/{item.id}")
