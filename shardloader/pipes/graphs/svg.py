"""A graph as a picture. It lives beside the pipes, since they show themselves in notebooks."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from html import escape
from itertools import pairwise

from shardloader.errors import ConfigError
from shardloader.pipes.graphs.layout import Spot, lay_out
from shardloader.pipes.graphs.node import Node

#: (fill, outline) for each kind of node, in every kind of drawing.
PALETTE = {
    "iter": ("#eaf2fe", "#3b74c9"),
    "map": ("#fff4dc", "#b9800f"),
    "tier": ("#f3f4f6", "#7b8494"),
}
_INK, _SOFT_INK, _EDGE = "#1b2330", "#465062", "#8a94a6"
_FONT = "ui-monospace, SFMono-Regular, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
_TITLE_SIZE, _TEXT_SIZE, _LINE = 13, 11, 16
_ADVANCE = 0.61  # a monospaced letter's width over its size, so boxes fit without measuring text
_MARGIN, _PADDING, _ROW_GAP, _ARROW = 14, 16, 30, 7
_LONGEST = 44  # letters in a line; the whole text is in the tooltip
_COLOUR = re.compile(r"#[0-9a-fA-F]{3,8}|[a-zA-Z]+|(rgb|hsl)a?\([0-9.,%/ ]+\)")


def one_line(text: str) -> str:
    """Text with newlines and other control characters spelled out, as in a string literal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def draw(
    nodes: Sequence[Node],
    colours: Mapping[str, str] | None = None,
    captions: Mapping[str, str] | None = None,
) -> str:
    colours, captions = colours or {}, captions or {}
    _check(nodes, colours, captions)
    lines = {node.name: _lines(node, captions.get(node.name, "")) for node in nodes}
    widths = {name: max(map(_width, texts)) + 2 * _PADDING for name, texts in lines.items()}
    spots, paths = lay_out(nodes, widths)
    heights: dict[int, float] = {}
    for name, spot in spots.items():
        heights[spot.row] = max(heights.get(spot.row, 0), len(lines[name]) * _LINE + 14)
    tops = [0.0]
    for row in range(len(heights)):
        tops.append(tops[-1] + heights[row] + _ROW_GAP)

    parts = [_edge(path, tops) for path in paths]
    for node in nodes:
        spot = spots[node.name]
        fill = colours.get(node.name, PALETTE[node.kind][0])
        parts.append(_box(node, lines[node.name], spot, tops[spot.row], heights[spot.row], fill))
    every = [*spots.values(), *(spot for path in paths for spot in path)]
    width = max((spot.x + spot.width / 2 for spot in every), default=0) + 2 * _MARGIN
    height = max(tops[-1] - _ROW_GAP, 0) + 2 * _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="{-_MARGIN} {-_MARGIN} {width:.0f} {height:.0f}" font-family="{_FONT}" '
        'text-anchor="middle" role="img" aria-label="The stages of a pipe">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _check(nodes: Sequence[Node], colours: Mapping[str, str], captions: Mapping[str, str]) -> None:
    names = [node.name for node in nodes]
    if unknown := sorted({*colours, *captions} - set(names)):
        raise ConfigError(f"the graph has no stage {unknown[0]!r}; it has {', '.join(names):.300}")
    for name, colour in colours.items():
        if not _COLOUR.fullmatch(colour):
            raise ConfigError(f'{colour!r} for {name} is not a colour such as "#f4a582"')


def _lines(node: Node, caption: str) -> list[tuple[str, int]]:
    """(text, font size) of each line in a node's box."""
    texts = [one_line(text) for text in (node.title, node.detail, *caption.splitlines()) if text]
    texts = [text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…" for text in texts]
    return [(text, _TEXT_SIZE if number else _TITLE_SIZE) for number, text in enumerate(texts)]


def _width(line: tuple[str, int]) -> float:
    text, size = line
    cells = sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
    return max(cells, 8) * size * _ADVANCE


def _box(
    node: Node, lines: list[tuple[str, int]], spot: Spot, top: float, height: float, fill: str
) -> str:
    shape = {"iter": 'rx="11"', "map": 'rx="0"', "tier": 'rx="4" stroke-dasharray="4 3"'}[node.kind]
    parts = [
        f'<g class="stage {node.kind}" data-name="{escape(one_line(node.name))}">',
        f"<title>{escape(one_line(node.label))}</title>",
        f'<rect x="{spot.x - spot.width / 2:.1f}" y="{top:.1f}" width="{spot.width:.1f}" '
        f'height="{height:.1f}" {shape} fill="{fill}" stroke="{PALETTE[node.kind][1]}" '
        'stroke-width="1.3"/>',
    ]
    baseline = top + (height - len(lines) * _LINE) / 2 + 12
    for number, (text, size) in enumerate(lines):
        style = f'fill="{_SOFT_INK}"' if number else f'fill="{_INK}" font-weight="600"'
        parts.append(
            f'<text x="{spot.x:.1f}" y="{baseline + number * _LINE:.1f}" font-size="{size}" '
            f"{style}>{escape(text)}</text>"
        )
    return "".join(parts) + "</g>"


def _edge(path: list[Spot], tops: list[float]) -> str:
    # Edges meet a box at ports of their own, so that their arrowheads do not pile up.
    xs = [spot.x for spot in path]
    xs[0] = _port(path[0], path[0].below, path[1])
    xs[-1] = _port(path[-1], path[-1].above, path[-2])
    end = tops[path[-1].row]
    steps = [f"M{xs[0]:.1f} {tops[path[1].row] - _ROW_GAP:.1f}"]
    for (x0, x1), spot in zip(pairwise(xs), path[1:], strict=True):
        y0, y1 = tops[spot.row] - _ROW_GAP, min(tops[spot.row], end - _ARROW)
        middle = (y0 + y1) / 2
        steps.append(f"V{y0:.1f}C{x0:.1f} {middle:.1f} {x1:.1f} {middle:.1f} {x1:.1f} {y1:.1f}")
    return (
        f'<g class="edge"><path d="{"".join(steps)}" fill="none" stroke="{_EDGE}" '
        f'stroke-width="1.4"/>'
        f'<path d="M{xs[-1]:.1f} {end:.1f}l-4 {-_ARROW}h8z" fill="{_EDGE}"/></g>'
    )


def _port(spot: Spot, neighbours: list[Spot], towards: Spot) -> float:
    place = sorted(neighbours, key=lambda neighbour: neighbour.x).index(towards)
    return spot.x + spot.width * ((place + 1) / (len(neighbours) + 1) - 0.5)
