"""A report in words and as a table, for the terminal and for the page."""

import textwrap
from collections.abc import Sequence

from shardloader.debug.profiling.report import Report, Stage
from shardloader.pipes.graphs.svg import one_line
from shardloader.wording import counted

HEADINGS = ("stage", "share", "own time", "waiting", "workers", "busy", "items", "bytes")
_LONGEST_NAME, _LINE = 48, 100


def duration(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}" if seconds >= 1e-8 else "0"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def size(nbytes: float) -> str:
    for power, unit in enumerate(("B", "KiB", "MiB", "GiB")):
        if (scaled := nbytes / 1024**power) < 999.5:
            return f"{scaled:.3g} {unit}"
    return f"{nbytes / 1024**4:,.2f} TiB"


def cells(report: Report, stage: Stage) -> tuple[str, ...]:
    """The text under each of `HEADINGS`."""
    return (
        one_line(str(stage)),
        f"{report.cost(stage):.0%}",
        duration(stage.own_seconds),
        duration(stage.wait_seconds),
        str(stage.workers or "-"),
        f"{stage.busy:.0%}",
        f"{stage.items:,}",
        size(stage.nbytes),
    )


def speed(report: Report) -> str:
    rate = report.steps / report.steady_seconds if report.steady_seconds > 0 else 0.0
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def as_text(report: Report, advice: Sequence[str]) -> str:
    lines = []
    if report.bottleneck:
        waiting = f"; the loop waits {report.share(report.waiting_seconds):.0%} of the time"
        lines += [
            f"{counted(report.steps, 'step')} in {duration(report.seconds)}; {speed(report)} a "
            f"second after {duration(report.startup_seconds)} of start-up{waiting * report.live}",
            "",
            *_table([HEADINGS, *(cells(report, stage) for stage in report.rows)]),
            "",
            f"Bottleneck: {one_line(str(report.bottleneck))}",
        ]
    for sentence in advice:
        lines += _wrapped(one_line(sentence))
    return "\n".join(lines)


def _wrapped(sentence: str) -> list[str]:
    # Code stays on one line, to be copied. Control characters are spelled out by now.
    parts = sentence.split("`")
    parts[1::2] = [code.replace(" ", "\0") for code in parts[1::2]]
    lines = textwrap.wrap(
        "`".join(parts),
        _LINE,
        initial_indent="- ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    names = [n if len(n) <= _LONGEST_NAME else n[: _LONGEST_NAME - 3] + "..." for n, *_ in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][1:]
    return [
        "  ".join([name.ljust(max(map(len, names))), *map(str.rjust, row[1:], widths)])
        for name, row in zip(names, rows, strict=True)
    ]
