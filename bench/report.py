"""Writes a suite's rows into the docs, which are the only place where results are kept.

A suite's table lies between `<!-- bench:SUITE -->` and `<!-- /bench -->`, in any page.
"""

import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from bench.paths import DOCS
from bench.rows import Figure, Row

_HEADINGS = ("Case", "Ours", "Value (p99)", "Against", "Value (p99)", "Ratio", "Target", "Result")


def _number(value: float) -> str:
    """Gives three significant digits, or all that come before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _amount(figure: Figure) -> str:
    if figure.unit == "bytes":
        return f"{_number(figure.value / (1 << 20))} MiB"
    if figure.unit == "nats":
        return f"{figure.value:.4f}"
    if figure.unit == "steps/s":
        return f"{_number(figure.value)} steps/s" + (f" ({_number(1e3 * figure.p99)} ms)" if figure.p99 else "")
    return f"{_number(1e3 * figure.value)} ms" + (f" ({_number(1e3 * figure.p99)})" if figure.p99 else "")


def cells(row: Row) -> list[str]:
    other = [row.other.label, _amount(row.other)] if row.other else ["", ""]
    ratio = "" if row.ratio is None else f"{row.ratio:.2f}" + ("" if row.bound else "×")
    target = "" if row.target is None else f"≤ {row.target:.3g}" if row.bound else f"≥ {row.target:.3g}×"
    verdict = "**missed**" if row.verdict == "missed" else row.verdict
    return [row.case, row.ours.label, _amount(row.ours), *other, ratio, target, verdict]


def _table(rows: Iterable[Row]) -> str:
    """Leaves out the columns that are empty."""
    columns = zip(_HEADINGS, *map(cells, rows), strict=True)
    lines = zip(*([heading, "---", *body] for heading, *body in columns if any(body)), strict=True)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page_of(suite: str) -> Path:
    for page in sorted(DOCS.glob("*.md")):
        if f"<!-- bench:{suite} -->" in page.read_text():
            return page
    raise SystemExit(f"No page in {DOCS} has the section <!-- bench:{suite} --> ... <!-- /bench -->")


def publish(suite: str, rows: Iterable[Row], machine: str) -> None:
    page = page_of(suite)
    section = re.compile(rf"(?<=<!-- bench:{suite} -->\n).*?(?=<!-- /bench -->)", re.DOTALL)
    table = f"\n{_table(rows)}\n\n{textwrap.fill(machine, 120)}\n\n"
    page.write_text(section.sub(lambda _: table, page.read_text(), count=1))
