"""The page's charts, as inline SVG that its style sheet colours."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from html import escape

import numpy as np

from shardloader.debug.profiling.events import Level, TimeSpan
from shardloader.debug.profiling.report import LOOP, WAITING, Lengths
from shardloader.debug.profiling.text import duration, size
from shardloader.pipes.graphs.svg import one_line

_MOST_BARS, _MOST_LANES = 220, 24
_SHOWN_ROWS = 0.995  # the longest rows would squeeze all others into a corner
_LABEL_GAP = 26  # between the middles of two labels on an axis


def text(value: str) -> str:
    """Anything of the user's, made safe for markup."""
    return escape(one_line(value))


def amount(level: Level) -> Callable[[float], str]:
    return size if level.stats.name.endswith("bytes") else "{:,.0f}".format


def level_chart(level: Level, began: float, ended: float) -> str:
    width, left, top, bottom = 260, 1, 18, 74
    peak, capacity = max(level.stats.peak, *(n for _, n in level.points)), level.stats.capacity
    # A bound far above the peak would flatten the line.
    ceiling = capacity if capacity and peak <= capacity <= 8 * max(peak, 1) else max(peak, 1)

    def x(time: float) -> float:
        return left + (width - 2 * left) * (time - began) / max(ended - began, 1e-9)

    points = [(x(time), bottom - (bottom - top) * n / ceiling) for time, n in level.points]
    steps = "".join(f"H{a:.1f}V{b:.1f}" for a, b in points)
    line = "M{:.1f} {:.1f}".format(*points[0]) + f"{steps}H{width - left}"
    bound = "capacity " if ceiling == capacity else ""
    parts = [
        f'<path class="grid" d="M{left} {top}H{width - left}"/>',
        f'<path class="area" d="{line}V{bottom}H{points[0][0]:.1f}Z"/>',
        f'<path class="line" d="{line}"/>',
        f'<path class="axis" d="M{left} {bottom}H{width - left}"/>',
        _label(left, top - 4, bound + amount(level)(ceiling), "start"),
        _label(left, bottom + 13, "0 s", "start"),
        _label(width - left, bottom + 13, duration(ended - began), "end"),
    ]
    return _svg(width, bottom + 16, f"The level of {level.stats.name} over time", parts)


def length_chart(lengths: Lengths) -> str:
    width, left, right, top, bottom = 1120, 52, 16, 34, 150
    values, counts = lengths.values, lengths.counts
    last = int(values[np.searchsorted(np.cumsum(counts), _SHOWN_ROWS * counts.sum())])
    last = max([last, *lengths.keys[:-1]])
    longest = max([int(values[-1]), *lengths.keys])
    last = longest if longest <= 1.3 * last + 8 else last + last // 20
    step = last // _MOST_BARS + 1
    shown = values <= last
    bars = np.bincount(values[shown] // step, counts[shown], last // step + 1)
    scale = (width - left - right) / (len(bars) * step)

    parts = []
    for tick in _ticks(bars.max(), 4, least=1):
        y = bottom - (bottom - top) * tick / bars.max()
        parts.append(f'<path class="grid" d="M{left} {y:.1f}H{width - right}"/>')
        parts.append(_label(left - 6, y + 4, f"{tick:,.0f}", "end"))
    for number in np.flatnonzero(bars).tolist():
        first, height = number * step, max((bottom - top) * bars[number] / bars.max(), 1)
        shade = "bar other" if np.searchsorted(lengths.keys, first) % 2 else "bar"
        span = f"{first:,}" if step == 1 else f"{first:,} to {first + step - 1:,}"
        parts.append(
            f'<rect class="{shade}" x="{left + first * scale + 0.5:.1f}" y="{bottom - height:.1f}" '
            f'width="{step * scale - 1:.1f}" height="{height:.1f}">'
            f"<title>length {span}: {bars[number]:,.0f} rows</title></rect>"
        )
    labelled = -math.inf
    for key in lengths.keys:
        if key <= last:
            x = left + (key + 1) * scale
            parts.append(f'<path class="key" d="M{x:.1f} {top - 10}V{bottom}"/>')
            if x - labelled >= _LABEL_GAP:
                parts.append(_label(x, top - 15, f"{key:,}", "middle", "key"))
                labelled = x
    if last < longest:
        tail = f"{counts[~shown].sum():,} more, up to {longest:,} →"
        parts.append(_label(width - right, bottom + 30, tail, "end"))
    parts.append(f'<path class="axis" d="M{left} {bottom}H{width - right}"/>')
    parts += [
        _label(left + (tick + 0.5) * scale, bottom + 15, f"{tick:,.0f}", "middle")
        for tick in _ticks(last, 10, least=1)
    ]
    return _svg(width, bottom + 34, f"Rows of each length in {lengths.field}", parts)


def timeline(
    spans: Sequence[TimeSpan], began: float, ended: float, colours: Mapping[str, str]
) -> str:
    """A lane for the loop and one for each worker. Spans without a colour are left out."""
    width, left, right, pitch = 860, 112, 20, 19
    scale = (width - left - right) / max(ended - began, 1e-9)
    lanes: dict[tuple[str, int], dict[str, list[list[float]]]] = defaultdict(dict)
    for span in sorted(spans, key=lambda span: span.start):
        if span.name in colours and (span.process or span.name in (LOOP, WAITING)):
            start = max(span.start - began, 0) * scale
            stop = (min(span.start + span.seconds, ended) - began) * scale
            runs = lanes[span.process, span.pid].setdefault(span.name, [])
            if runs and start - runs[-1][1] < 0.05:
                runs[-1][1] = max(runs[-1][1], stop)
            elif stop > start:
                runs.append([start, stop])
    order = sorted(lanes, key=lambda lane: (not lane[0], lane[1]))
    order = order if len(order) <= _MOST_LANES else [*order[: _MOST_LANES - 1], order[-1]]
    parts = []
    for number, lane in enumerate(order):
        y = number * pitch
        parts.append(_label(left - 10, y + 11, (lane[0] or "trainer")[-18:], "end"))
        parts.append(
            f'<rect class="lane" x="{left}" y="{y}" width="{width - left - right}" height="14"/>'
        )
        for name, runs in lanes[lane].items():
            boxes = "".join(
                f"M{left + a:.2f} {y}H{left + b:.2f}v14H{left + a:.2f}Z" for a, b in runs
            )
            parts.append(
                f'<path fill="{colours[name]}" d="{boxes}"><title>{text(name)}</title></path>'
            )
    bottom = len(order) * pitch + 10
    parts += [
        _label(left + tick * scale, bottom, duration(tick), "middle")
        for tick in _ticks(ended - began, 8)
    ]
    return _svg(width, bottom + 4, "What each process did over time", parts) if order else ""


def _ticks(top: float, most: int, least: float = 1e-9) -> list[float]:
    """Round numbers from 0 to `top`."""
    rough = max(top / most, least)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * number for number in range(int(top / step) + 1)]


def _label(x: float, y: float, words: str, anchor: str, kind: str = "tick") -> str:
    return (
        f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text(words)}</text>'
    )


def _svg(width: int, height: int, title: str, parts: Sequence[str]) -> str:
    return (
        f'<svg class="chart" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{text(title)}">{"".join(parts)}</svg>'
    )
