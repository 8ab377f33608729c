"""The built-in `deliver` kind."""

from jobflow.config.registry import Kind
from jobflow.handlers.deliver import Deliver
from jobflow.model.item import Item


async def deliver(item: Item) -> None:
    await item.config(item)


DELIVER = Kind(deliver, config=Deliver)
