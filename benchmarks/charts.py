"""The chart of the topic `peers`."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contest.roster import ENTRANTS, OURS
from benchmarks.contest.standings import Standings
from benchmarks.figures import compact, times

ACCENT, GREY, INK, FAINT = "#1f6feb", "#b6bec8", "#1f2328", "#656d76"
STYLE = {"font.size": 9, "text.color": INK, "ytick.color": INK, "savefig.dpi": 150}
_COLUMNS = 2


def bars(axes: Axes, values: dict[str, float], ours: set[str], notes: list[str]) -> None:
    """From zero, and each labelled with its figure, so that no axis is needed."""
    colours = [ACCENT if name in ours else GREY for name in values]
    drawn = axes.barh(list(values), list(values.values()), color=colours, height=0.72)
    axes.bar_label(drawn, notes, padding=4)
    axes.set(xticks=[], xlim=(0, 1.24 * max(values.values())), ylim=(len(values) - 0.4, -0.6))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text() in ours else "normal")


def panel(axes: Axes, standings: Standings) -> None:
    """Each library once, at the best of its ways."""
    best: dict[str, float] = {}
    for name in standings.ranking():
        best.setdefault(ENTRANTS[name].title.split(",")[0], standings.speed(name))
    bars(axes, best, {ENTRANTS[OURS].title}, [compact(speed) for speed in best.values()])
    axes.set_title(standings.name, loc="left", fontsize=11, fontweight="bold")
    axes.set_title(f"{times(standings.lead())} the best peer", loc="right", fontsize=9, c=FAINT)


@rc_context(STYLE)
def draw_peers(everything: list[Standings], path: Path) -> None:
    lines = -(-len(everything) // _COLUMNS)
    figure = Figure((10, 0.5 + 2.0 * lines), layout="constrained")
    figure.get_layout_engine().set(hspace=0.08, wspace=0.04, w_pad=0.1, h_pad=0.08)
    figure.suptitle("Shuffled rows a second after the first epoch (more is better)", fontsize=13)
    note = "Each peer is at its best setting, with hand-vectorised code where its API allows it."
    figure.supxlabel(note, fontsize=9, c=FAINT)
    for number, standings in enumerate(everything):
        panel(figure.add_subplot(lines, _COLUMNS, number + 1), standings)
    figure.savefig(path)
