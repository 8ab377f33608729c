"""Read UBL and CII invoices from a hot folder, and file each in `done` or `failed`.

python examples/invoice_intake.py [FOLDER]

Without a folder, it makes a few samples in a temporary one.
"""

import argparse
import re
import tempfile
from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from xml.etree import ElementTree

import anyio

from jobflow import Engine, Fail, Item, Job
from jobflow.pollers import Folder

# Where each syntax keeps the number, the date, the total with tax and the currency, by its root element.
UBL = ("ID", "IssueDate", "LegalMonetaryTotal/TaxInclusiveAmount", "DocumentCurrencyCode")
SETTLEMENT = "SupplyChainTradeTransaction/ApplicableHeaderTradeSettlement"
CII = (
    "ExchangedDocument/ID",
    "ExchangedDocument/IssueDateTime/DateTimeString",
    f"{SETTLEMENT}/SpecifiedTradeSettlementHeaderMonetarySummation/GrandTotalAmount",
    f"{SETTLEMENT}/InvoiceCurrencyCode",
)
FIELDS = {"Invoice": UBL, "CreditNote": UBL, "CrossIndustryInvoice": CII}


def read_invoice(item: Item) -> dict[str, str]:
    # A bad document stays bad, so these errors raise Fail. Any other error is retried.
    try:
        root = ElementTree.fromstring(item.file.read_bytes())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise Fail(f"It is not well-formed XML: {error}") from None
    kind = root.tag.rpartition("}")[2]
    if kind not in FIELDS:
        raise Fail(f"It is neither a UBL nor a CII invoice: its root element is <{kind}>.")
    number, issued, total, currency = (text_at(root, path) for path in FIELDS[kind])
    try:
        day = date.fromisoformat(issued[:10])  # UBL may add a time zone
    except ValueError:
        raise Fail(f"Its date {issued!r} is not a date such as 2030-01-31.") from None
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", total):
        raise Fail(f"Its total {total!r} is not a number such as 1234.50.")
    amount = Decimal(total) * (-1 if kind == "CreditNote" or type_code(root) == "381" else 1)
    return {"number": number, "date": day.isoformat(), "total": str(amount), "currency": currency}


def text_at(root: ElementTree.Element, path: str) -> str:
    if text := root.findtext("{*}" + path.replace("/", "/{*}"), "").strip():
        return text
    raise Fail(f"It has no {path}.")


def type_code(root: ElementTree.Element) -> str:
    return (
        root.findtext("{*}InvoiceTypeCode") or root.findtext("{*}ExchangedDocument/{*}TypeCode", "")
    ).strip()


async def take_in(folder: Path) -> None:
    # A service would give a stalled writer the default hour. This runs once, so a cut file fails at once.
    poller = Folder(folder, "*.xml", ignore_case=True, order="name", give_up_after=0)
    invoices = Job("invoices", read_invoice, poller=poller, concurrency=4)
    began = datetime.now(UTC)

    async with Engine([invoices], store=folder / ".jobflow.db") as engine:
        summary = await engine.drain(retries=True)
        items = [item for item in await engine.items() if item.ended_at and item.ended_at >= began]

    totals: Counter[str] = Counter()
    for item in items:
        if item.state == "done":
            totals[item.data["currency"]] += Decimal(item.data["total"])
            result = "{number!r:22} {date} {total:>12} {currency}".format(**item.data)
        else:
            result = item.error
        print(f"{item.state:7}{item.file.name!r:34} {result}")
    for line in (*summary.reasons, *(problem.message for problem in summary.problems)):
        print(line)
    print(f"\n{summary.done} in {folder / 'done'}")
    print(f"{summary.failed} in {folder / 'failed'}")
    for currency, total in totals.items():
        print(f"Total: {total:,} {currency}")


def make_samples(folder: Path) -> None:
    for number, total in enumerate(("119.00", "2380.50"), start=1):
        (folder / f"ubl-{number}.xml").write_text(
            f"""<Invoice xmlns="urn:oasis:names:specification:ubl:schema:xsd:Invoice-2"
                xmlns:b="urn:oasis:names:specification:ubl:schema:xsd:CommonBasicComponents-2"
                xmlns:a="urn:oasis:names:specification:ubl:schema:xsd:CommonAggregateComponents-2">
              <b:ID>U-{number}</b:ID>
              <b:IssueDate>2030-01-0{number}</b:IssueDate>
              <b:DocumentCurrencyCode>EUR</b:DocumentCurrencyCode>
              <a:LegalMonetaryTotal><b:TaxInclusiveAmount>{total}</b:TaxInclusiveAmount></a:LegalMonetaryTotal>
            </Invoice>"""
        )
    (folder / "cii-1.xml").write_text(
        """<r:CrossIndustryInvoice xmlns:r="urn:un:unece:uncefact:data:standard:CrossIndustryInvoice:100"
            xmlns="urn:un:unece:uncefact:data:standard:ReusableAggregateBusinessInformationEntity:100"
            xmlns:u="urn:un:unece:uncefact:data:standard:UnqualifiedDataType:100">
          <r:ExchangedDocument>
            <ID>C-1</ID>
            <IssueDateTime><u:DateTimeString format="102">20300103</u:DateTimeString></IssueDateTime>
          </r:ExchangedDocument>
          <r:SupplyChainTradeTransaction><ApplicableHeaderTradeSettlement>
            <InvoiceCurrencyCode>EUR</InvoiceCurrencyCode>
            <SpecifiedTradeSettlementHeaderMonetarySummation>
              <GrandTotalAmount>59.50</GrandTotalAmount>
            </SpecifiedTradeSettlementHeaderMonetarySummation>
          </ApplicableHeaderTradeSettlement></r:SupplyChainTradeTransaction>
        </r:CrossIndustryInvoice>"""
    )
    (folder / "malformed.xml").write_text("<Invoice><ID>7</Invoice>")


def main() -> None:
    parser = argparse.ArgumentParser(description="Read the XML invoices in a folder, and file them.")
    parser.add_argument("folder", nargs="?", type=Path, help="by default, samples in a temporary folder")
    folder = parser.parse_args().folder
    if folder is None:
        folder = Path(tempfile.mkdtemp(prefix="invoices-"))
        make_samples(folder)
    elif not folder.is_dir():
        parser.error(f"{folder} is not a folder")
    anyio.run(take_in, folder)


if __name__ == "__main__":
    main()
