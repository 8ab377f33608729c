"""A typed handler that a worker process can import."""

from dataclasses import dataclass
from decimal import Decimal


@dataclass
class Invoice:
    total: Decimal


def double(item):
    return Invoice(item.data.total * 2)
