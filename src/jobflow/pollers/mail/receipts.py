"""The receipts that keep a message from making two items.

A receipt is stored in one transaction with its message's item, and outlives the item's record. The server
hears of the message only after that, so one that is fetched again meets its receipt.
"""

from typing import Any

from jobflow.files.settings import Receipt
from jobflow.state.scopes import MAIL_RECEIPTS


def receipt_for(job: str, data: dict[str, Any]) -> Receipt:
    return Receipt(MAIL_RECEIPTS, f"{data['sha256']} {job}", data["damage"])
