"""The chart. It has no background, and its colours stand out from both white and near black."""

from collections.abc import Sequence
from pathlib import Path

from bench.arena import CLIENTS
from bench.rows import Row

_INK = "#767d86"
_COLOURS = dict(zip(CLIENTS.values(), ("#2f81d6", "#d9730d", "#1f9e78"), strict=True))
_BAR = 1.0
_GAP = 0.9


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import figure, lines, patches, rc_context, ticker

    cases: dict[str, list[Row]] = {}
    for row in rows:
        cases.setdefault(row.case.replace("`", ""), []).append(row)
    height = len(rows) * _BAR + len(cases) * _GAP
    inked = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")
    with rc_context({"font.size": 9.5, "svg.hashsalt": "optstate", **dict.fromkeys(inked, _INK)}):  # type: ignore[arg-type,unused-ignore]
        picture = figure.Figure(figsize=(8.4, 1.1 + 0.16 * height), layout="constrained")
        axes = picture.subplots()
        y, middles, extent = 0.0, [], [1.0]
        for group in cases.values():
            middles.append(y + (len(group) - 1) * _BAR / 2)
            for row in group:
                assert row.ratio and row.target
                axes.barh(y, row.ratio - 1, 0.8 * _BAR, left=1, color=_COLOURS[row.ours.label])
                axes.plot([row.target] * 2, [y - _BAR / 2, y + _BAR / 2], color=_INK, linewidth=2)
                axes.text(1, y, f"{row.ratio:.2f}×", ha="right", va="center", transform=axes.get_yaxis_transform())
                extent += row.ratio, row.target
                y += _BAR
            y += _GAP
        axes.axvline(1, color=_INK, linewidth=0.8)
        axes.set(xscale="log", xlim=(0.9 * min(extent), 1.8 * max(extent)), ylim=(y - _GAP, -_BAR))
        axes.set_xlabel("Times as fast as the PyTorch peer")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set_yticks(middles, list(cases))
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.spines[["left", "right", "top"]].set_visible(False)
        keys = [patches.Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
        target = lines.Line2D([], [], color=_INK, marker="|", markersize=10, mew=2, linestyle="", label="target")
        picture.legend(handles=[*keys, target], loc="outside upper right", ncols=4, frameon=False)
        picture.savefig(path, transparent=True, metadata={"Date": None})
