"""The README's chart: a panel for each comparison, with a bar for each side."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers import OURS
from benchmarks.table import figure_text
from benchmarks.targets import Verdict

# There is no background, and each colour has a contrast of 4 or more with both white and near black.
_INK, _ACCENT, _PEER = "#737b85", "#2f7be0", "#8b949e80"
_STYLE = {
    "font.size": 10,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "omnirt",  # The same figures give the same file.
    "text.color": _INK,
    "ytick.labelcolor": _INK,
}
_COLUMNS = 2


def draw(verdicts: Sequence[Verdict], machine: str, file: Path) -> None:
    if not (comparisons := [verdict for verdict in verdicts if verdict.comparison]):
        return
    rows, bars = -(-len(comparisons) // _COLUMNS), max(len(comparison.sides) for comparison in comparisons)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9.6, 0.3 + rows * (0.5 + 0.22 * bars)), layout="constrained")
        for index, comparison in enumerate(comparisons):
            _panel(figure.add_subplot(rows, _COLUMNS, index + 1), comparison, bars)
        figure.supxlabel(f"{machine}. × is omnirt's lead over the best of the others.", fontsize=9)
        figure.savefig(file, transparent=True, metadata={"Date": None} if file.suffix == ".svg" else None)


def _panel(axes: Axes, comparison: Verdict, bars: int) -> None:
    colours = [_ACCENT if side == OURS else _PEER for side in comparison.sides]
    drawn = axes.barh(list(comparison.sides), list(comparison.sides.values()), height=0.72, color=colours)
    texts = [f"{figure_text(figure)} {comparison.unit}" for figure in comparison.sides.values()]
    ours = axes.bar_label(drawn, texts, padding=4)[list(comparison.sides).index(OURS)]
    lead = "" if comparison.ratio is None else f", {comparison.ratio:.2f}×"
    ours.set(text=ours.get_text() + lead, color=_ACCENT, fontweight="bold")
    axes.set_title(comparison.measure, loc="left", fontsize=10, fontweight="bold", pad=3)
    axes.set(xlim=(0, 1.95 * max(comparison.sides.values())), ylim=(bars - 0.3, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
