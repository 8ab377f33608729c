"""The results, as records for JSON and as a Markdown table."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from benchmarks.model import Row, Side
from benchmarks.running import Result


def record(case: str, row: Row, results: Mapping[Side, Result], *, judge: bool) -> dict[str, Any]:
    sides = [
        {"label": side.label, "trial": side.trial, "settings": side.settings, **attrs.asdict(results[side])}
        for side in row.sides
    ]
    facts = {"case": case, "work": row.work, "unit": row.unit, "target": row.target, "sides": sides}
    if any(side["error"] for side in sides):
        return {**facts, "verdict": "failed"}
    figures = [results[side].median(row.figure) for side in row.sides]
    if row.figure == "skipped":  # a median would hide a run that skipped some
        figures = [max(run[row.figure] for run in results[row.side].runs)]
    ratio = figures[0] / figures[1] if row.beside else None
    verdict = ""
    if judge and row.target:
        verdict = "met" if row.meets(figures[0] if ratio is None else ratio) else "missed"
    return {**facts, "figures": figures, "ratio": ratio, "verdict": verdict}


def table(records: Sequence[Mapping[str, Any]]) -> str:
    lines = ["| Case | Work | jobflow | Beside | Ratio | Target | Result |", "|---" * 7 + "|"]
    return "\n".join(lines + [f"| {' | '.join(_cells(each))} |" for each in records])


def _cells(record: Mapping[str, Any]) -> list[str]:
    sides, unit, measured = record["sides"], record["unit"], ["", "", ""]
    for place, figure in enumerate(record.get("figures", ())):
        chosen = ", ".join(f"{name}={value}" for name, value in sides[place]["chosen"].items())
        label = f"{sides[place]['label']}: " if place else ""
        measured[place] = f"{label}{_number(figure)}{unit}{f' ({chosen})' if chosen else ''}"
    if record.get("ratio") is not None:
        measured[2] = f"{_number(record['ratio'])}x"
    target = f"{record['target']}{'x' if len(sides) > 1 else unit}" if record["target"] else ""
    return [f"`{record['case']}`", record["work"], *measured, target, record["verdict"]]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
