"""A report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import cycle

import numpy as np

from shardloader.debug.profiling import charts
from shardloader.debug.profiling.charts import text
from shardloader.debug.profiling.events import Level, TimeSpan
from shardloader.debug.profiling.report import LOOP, WAITING, Lengths, Report, Stage
from shardloader.debug.profiling.text import HEADINGS, cells, duration, size, speed
from shardloader.pipes.graphs import svg
from shardloader.wording import counted

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
# Fills for a cost of 0, a half and 1. All are light enough for dark text.
_HEAT = np.array([(247, 248, 250), (253, 196, 140), (247, 134, 104)])
_WORST, _LOOP, _IDLE = "#e4572e", "#2f9e78", "#c9ced8"
_OTHERS = ("#3b74c9", "#8e6bbf", "#e0a32e", "#3fb0c4", "#c76b98", "#7c8a3a")
_HINTS = {
    "share": "The share of the run that went to this stage",
    "own time": "Its own work, summed over its workers",
    "waiting": "For its inputs and its workers; for a tier, the idle time of its workers",
    "busy": "The share of its workers' time that they spent on it",
    "bytes": "Of its output, estimated from a sample",
}


def page(report: Report, advice: Sequence[str], spans: Sequence[TimeSpan]) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    body = [_verdict(report, advice)]
    if report.bottleneck:
        body += _sections(report, spans)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<link rel="icon" href="data:,"><title>shardloader profile</title>\n'
        f"<style>\n{style}</style></head>\n<body><main>\n"
        + "\n".join(body)
        + "\n</main></body></html>\n"
    )


def _sections(report: Report, spans: Sequence[TimeSpan]) -> Iterator[str]:
    colours = _colours(report)
    yield _figures(report)
    yield '<div class="pair">'
    yield _card("graph", "Graph", "coloured by cost", f"<div>{_graph(report)}</div>")
    yield '<div class="stack">'
    yield _card("stages", "Stages", "", _bar(report, colours) + _table(report, colours))
    if report.levels:
        plots = "".join(_level(level, report.began, report.ended) for level in report.levels)
        note = "as the loop found them; an empty queue means that what fills it is the slow side"
        yield _card("buffers", "Buffers", note, f'<div class="plots">{plots}</div>')
    if lanes := charts.timeline(spans, report.began, report.ended, colours | {WAITING: _IDLE}):
        note = "in the colours of the table; grey is the loop waiting for data"
        yield _card("timeline", "Timeline", note, lanes)
    yield "</div></div>"
    yield from map(_lengths, report.lengths)


def _card(kind: str, title: str, note: str, content: str) -> str:
    heading = f"<h2>{text(title)} <small>{text(note)}</small></h2>"
    return f'<section class="card {kind}">{heading}{content}</section>'


def _verdict(report: Report, advice: Sequence[str]) -> str:
    stage = report.bottleneck
    title = f"Bottleneck: <b>{text(str(stage))}</b>" if stage else "No steps"
    items = "".join(f"<li>{_with_code(sentence)}</li>" for sentence in advice)
    mood = "fed" if stage is report.loop else "starved"
    return (
        f'<header class="{mood}"><p class="brand">shardloader profile</p><h1>{title}</h1>'
        f'<ul class="advice">{items}</ul></header>'
    )


def _with_code(sentence: str) -> str:
    parts = [text(part) for part in sentence.split("`")]
    parts[1::2] = [f"<code>{code}</code>" for code in parts[1::2]]
    return "".join(parts)


def _figures(report: Report) -> str:
    figures = {"steps a second": speed(report)}
    if report.live:
        figures["waiting for data"] = f"{report.share(report.waiting_seconds):.0%}"
    figures |= {
        f"for {counted(report.steps, 'step')}": duration(report.seconds),
        "start-up": duration(report.startup_seconds),
        "delivered": size(report.loop.nbytes),
    }
    if report.padding_share:
        figures["padding"] = f"{report.padding_share:.1%}"
    tiles = "".join(f"<li><b>{value}</b>{name}</li>" for name, value in figures.items())
    return f'<ul class="figures">{tiles}</ul>'


def _colours(report: Report) -> dict[str, str]:
    others, bottleneck = cycle(_OTHERS), report.bottleneck
    colours = {s.name: _WORST if s is bottleneck else next(others) for s in report.stages}
    return colours | {LOOP: _LOOP}


def _heat(cost: float) -> str:
    channels = (round(np.interp(cost, (0, 0.5, 1), channel)) for channel in _HEAT.T)
    return "#{:02x}{:02x}{:02x}".format(*channels)


def _graph(report: Report) -> str:
    stages = {stage.name: stage for stage in report.rows}
    nodes = report.graph.nodes
    if report.live:
        last = nodes[-1]
        nodes += (replace(last, name=LOOP, title=LOOP, detail="", inputs=(last.name,)),)
    shown = [node.name for node in nodes if node.name in stages]
    fills = {name: _heat(report.cost(stages[name])) for name in shown}
    captions = {name: _caption(report, stages[name]) for name in shown}
    return svg.draw(nodes, fills, captions)


def _caption(report: Report, stage: Stage) -> str:
    share = f"{report.cost(stage):.0%} of the time"
    return "" if share.startswith("0") else share


def _bar(report: Report, colours: dict[str, str]) -> str:
    """The run from left to right, by who took the time."""
    parts = []
    for stage in report.rows:
        if (cost := report.cost(stage)) >= 0.002:
            words = f"{text(stage.name.rpartition('/')[2])} {cost:.0%}"
            parts.append(
                f'<span style="flex:{100 * cost:.2f};background:{colours[stage.name]}" '
                f'title="{words}">{words if cost >= 0.12 else ""}</span>'
            )
    return f'<div class="split">{"".join(parts)}</div>'


def _table(report: Report, colours: dict[str, str]) -> str:
    head = "".join(f'<th title="{text(_HINTS.get(name, ""))}">{name}</th>' for name in HEADINGS)
    rows, bottleneck = [], report.bottleneck
    for stage in report.rows:
        spent = ", ".join(f"{name} {duration(s)}" for name, s in stage.functions.items())
        name = (
            f'<i style="background:{colours[stage.name]}"></i>{text(stage.name)} '
            f"<small>{text(spent or stage.detail)}</small>"
        )
        figures = "".join(f"<td>{cell}</td>" for cell in cells(report, stage)[1:])
        mark = ' class="worst"' if stage is bottleneck else ""
        rows.append(f'<tr{mark}><td title="{text(str(stage))}">{name}</td>{figures}</tr>')
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    return f'<div class="scroll">{table}</div>'


def _level(level: Level, began: float, ended: float) -> str:
    stats = level.stats
    full = f" · full {duration(stats.seconds_full)}" if stats.seconds_full else ""
    return (
        f"<figure><figcaption><b>{text(stats.name)}</b> <small>{text(level.stage)}</small>"
        f"</figcaption>{charts.level_chart(level, began, ended)}"
        f"<p>peak {charts.amount(level)(stats.peak)}{full} · empty "
        f"{duration(stats.seconds_empty)}</p></figure>"
    )


def _lengths(lengths: Lengths) -> str:
    note = counted(int(lengths.counts.sum()), "row")
    if lengths.keys:
        note += "; bucket keys " + ", ".join(map(str, lengths.keys))
    return _card("lengths", f"Lengths of {lengths.field}", note, charts.length_chart(lengths))
