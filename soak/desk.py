"""The operator, who gives each item the fate that its file asks for."""

from contextlib import suppress

import anyio

from jobflow import Client, FolderUnavailableError, NotFoundError, StateError, StoreUnavailableError
from soak.line import INBOXES

BY = "operator"


async def operate(store):
    to_erase = set()  # an erasure that is cut short leaves no tags to find the item by
    async with Client(store) as client:
        while True:
            with suppress(StoreUnavailableError, NotFoundError):  # at first the store knows no job
                await _clear_held(client)
                await _retry_failed(client)
                await _erase_private(client, to_erase)
            await anyio.sleep(0.25)


async def _clear_held(client):
    if not await client.count("judge", "held"):
        return
    # Only those of some suppliers, so that the others are cancelled one by one.
    await client.cancel_all("judge", "held", tags={"fate": "withdrawn", "supplier": {0, 1}}, by=BY)
    while item := await client.claim("judge", by=BY, lease="1s"):
        with suppress(StateError):  # the call was repeated, since the store's answer was lost
            if item.reason == "checked":
                await client.release(item, to="book", by=BY)
            elif item.reason == "parked":
                await client.move(item, "shelf", by=BY)
            else:
                await client.cancel(item, by=BY)


async def _retry_failed(client):
    await client.retry_all("book", "failed", by=BY)
    for job in (*INBOXES, "judge", "export", "deliver"):  # not "reject", whose list only grows
        for item in await client.items(job, "failed"):
            if "cut short" not in item.error:
                with suppress(StateError):
                    await client.retry(item, by=BY)


async def _erase_private(client, to_erase):
    to_erase.update(item.id for item in await client.items(tags={"fate": "private"}) if not item.parent)
    for item_id in list(to_erase):
        with suppress(FolderUnavailableError):
            with suppress(NotFoundError):
                await client.erase(item_id, by=BY)
            to_erase.remove(item_id)
