"""Writes the results into the marked sections of a Markdown page.

A section lies between `<!-- bench:NAME -->` and `<!-- /bench -->`. NAME is a suite, `machine`, `chart` or `missed`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bench import chart
from bench.results import Measured
from bench.rows import Figure, Row

_SECTION = re.compile(r"(<!-- bench:([\w-]+) -->\n).*?(<!-- /bench -->)", re.DOTALL)
_HEADINGS = (
    "Case",
    "Ours",
    "Value (p99)",
    "Against",
    "Value (p99)",
    "Ratio",
    "Target",
    "Result",
    "Ratio, peer untuned",
    "Floor",
    "Ratio at the floor",
)


def _number(value: float) -> str:
    """Gives three significant digits, or all that come before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _amount(figure: Figure) -> str:
    if figure.unit == "bytes":
        return f"{_number(figure.value / (1 << 20))} MiB"
    if figure.unit == "steps/s":
        return f"{_number(figure.value)} steps/s" + (f" ({_number(1e3 * figure.p99)} ms)" if figure.p99 else "")
    return f"{_number(1e3 * figure.value)} ms" + (f" ({_number(1e3 * figure.p99)})" if figure.p99 else "")


def cells(row: Row) -> list[str]:
    other = [row.other.label, _amount(row.other)] if row.other else ["", ""]
    ratio = "" if row.ratio is None else f"{row.ratio:.2f}" + ("" if row.bound else "×")
    target = "" if row.target is None else f"≤ {row.target:.3g}" if row.bound else f"≥ {row.target:.3g}×"
    verdict = "**missed**" if row.verdict == "missed" else row.verdict
    untuned = ""
    if row.other and row.other.untuned:
        untuned = f"{replace(row, other=replace(row.other, value=row.other.untuned)).ratio:.2f}×"
    floor = ["", ""]
    if row.floor:
        floor = [
            f"{row.floor.label}, {_number(1e3 * row.floor.value)} ms",
            f"{replace(row, ours=row.floor).ratio:.2f}×",
        ]
    return [row.case, row.ours.label, _amount(row.ours), *other, ratio, target, verdict, untuned, *floor]


def _table(rows: Iterable[Row]) -> str:
    """Leaves out the columns that are empty."""
    columns = zip(_HEADINGS, *map(cells, rows), strict=True)
    lines = zip(*([heading, "---", *body] for heading, *body in columns if any(body)), strict=True)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _machine(results: Mapping[str, Measured]) -> str:
    """Says which suites a fact holds for, if it does not hold for all."""
    facts: dict[tuple[str, str], list[str]] = {}
    for suite, measured in results.items():
        for fact in measured.machine.items():
            facts.setdefault(fact, []).append(suite)
    return "\n".join(
        f"- {name}: {value}" + ("" if len(suites) == len(results) else f" ({', '.join(suites)})")
        for (name, value), suites in facts.items()
    )


def _missed(rows: Sequence[Row]) -> str:
    missed = [row for row in rows if row.verdict == "missed"]
    targets = sum(row.target is not None for row in rows)
    if not missed:
        return f"All {targets} targets are met."
    beyond = sum(row.is_beyond_floor for row in missed)
    return (
        f"Of {targets} targets, {targets - len(missed)} are met. These are not, and for {beyond} of them "
        f"even the floor is too slow:\n\n{_table(missed)}"
    )


def render(results: Mapping[str, Measured], page: Path, picture: Path) -> None:
    """A suite that has no results keeps its section. The sections that sum up come from `results` alone."""
    rows = [row for measured in results.values() for row in measured.rows]
    sections = {suite: _table(measured.rows) for suite, measured in results.items()}
    sections |= {"machine": _machine(results), "missed": _missed(rows)}
    if headlines := [row for row in rows if row.headline]:
        chart.draw(headlines, picture)
        sections["chart"] = f"![How many times as fast as PyTorch each client is, case by case]({picture.name})"
    text = page.read_text()
    if unmarked := results.keys() - {match[2] for match in _SECTION.finditer(text)}:
        raise SystemExit(f"{page} lacks the section <!-- bench:{min(unmarked)} --> ... <!-- /bench -->")
    page.write_text(_SECTION.sub(lambda m: f"{m[1]}\n{sections[m[2]]}\n\n{m[3]}" if m[2] in sections else m[0], text))
