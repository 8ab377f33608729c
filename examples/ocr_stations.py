"""How many OCR stations do we need? Simulate a morning, and read the answer off the waits.

Run it with `python examples/ocr_stations.py`. It needs no scanner, folder or database.
"""

from datetime import timedelta

from jobflow import Item, Job, Lane
from jobflow.pollers import Folder
from jobflow.testing import Arrivals, Simulation, Station, Varying, simulate

#: 95 of 100 scans should reach OCR within this time.
TARGET = timedelta(minutes=2)


def real_work(item: Item) -> None:
    raise NotImplementedError("A simulation calls no handler.")


# `concurrency=None` leaves the limit to the stations. The default of 1 counts over all of them.
importing = Job("import", real_work, poller=Folder("scans", "*.pdf"), then="ocr", concurrency=None)
ocr = Job("ocr", real_work, then="export", concurrency=None)
export = Job("export", real_work, concurrency=None)

HANDLING = {importing: "2s", ocr: Varying("80s", spread=0.6), export: "3s"}


def with_ocr_stations(count: int) -> Simulation:
    return simulate(
        [importing, ocr, export],
        arrivals={importing: "150/h"},
        handling=HANDLING,
        failures={ocr: 0.02},
        stations=[
            Station("server", run=[importing, export], slots=2),
            Station("ocr", run=[ocr], slots=1, count=count),
        ],
        duration="4h",
    )


def stations_needed() -> int:
    print("OCR stations  median wait  p95 wait  backlog at the end")
    for count in range(2, 20):
        outcome = with_ocr_stations(count).jobs["ocr"]
        median, p95 = (round(wait.total_seconds()) for wait in (outcome.waits.median, outcome.waits.p95))
        print(f"{count:>12}  {median:>10}s  {p95:>7}s  {outcome.backlog[-1]:>18}")
        if outcome.waits.p95 <= TARGET:
            return count
    raise SystemExit("No number of stations meets the target.")


def after_an_outage(share: dict[Job, float]) -> Simulation:
    """Every station does everything, later steps first, and 400 documents are already waiting for OCR."""
    return simulate(
        [Lane([export, ocr, importing], share=share)],
        arrivals={importing: "150/h", ocr: Arrivals(backlog=400)},
        handling=HANDLING,
        stations=Station(count=6),
        duration="4h",
    )


def main() -> None:
    print(f"\nWe need {stations_needed()} OCR stations to keep the p95 wait within {TARGET}.")

    print("\nWith workflow steps first on every station, import starves:\n")
    print(after_an_outage(share={}))

    print("\nA share of the items cures it:\n")
    print(after_an_outage(share={importing: 0.25}))


if __name__ == "__main__":
    main()
