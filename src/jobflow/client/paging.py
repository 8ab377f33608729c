"""Reading records a page at a time."""

from collections.abc import AsyncIterator, Sequence

from jobflow.protocols.store import Record, Store, Where

PAGE = 1000


async def pages(
    store: Store, where: Where, limit: int | None = None, *, first: int | None = None
) -> AsyncIterator[Sequence[Record]]:
    """Matching records a page at a time, so that a large answer blocks neither the store nor the loop.

    `first` is a smaller size for the first page, for a caller who may need no more.
    """
    while size := min(first or PAGE, PAGE if limit is None else limit, PAGE):
        page = await store.find(where, size)
        yield page
        if len(page) < size:
            return
        where = where._replace(after_seq=page[-1].seq, after_created=page[-1].created)
        first, limit = None, limit and limit - size
