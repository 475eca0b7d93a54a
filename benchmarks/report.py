"""Writes this release's saved results between the markers of the manual's pages, and the chart."""

import re
from itertools import groupby
from pathlib import Path

import shardloader as sl
from benchmarks.contest.standings import Standings
from benchmarks.contest.tables import speed_table
from benchmarks.figures import markdown_table, shown
from benchmarks.settings import CHECKOUT, scaled
from benchmarks.storage import load_results, run_folder
from benchmarks.summary import summary

DOCS = CHECKOUT / "docs"
PAGES = ["benchmarks.md", "benchmark-methods.md"]
CHART = "images/peers.png"
#: Each section of results, and the command that measures it.
COMMANDS = {"gpu": "python -m benchmarks device", "cpu": "scripts/benchmark device"} | {
    topic: f"scripts/benchmark {topic}"
    for topic in ("peers", "media", "gaps", "pretraining", "padding", "shuffle", "scale", "service")
}
_MARKED = re.compile(r"<!-- begin (\w+) -->.*?<!-- end \1 -->", re.DOTALL)


def render() -> Path:
    """Nothing that was between the markers is kept. A smoke test writes to a copy."""
    folder = scaled(DOCS, run_folder())
    results = {section: load_results(section) for section in COMMANDS}
    rows = {
        section: [row for part in parts.values() for row in part["rows"]]
        for section, parts in results.items()
    }
    bodies = {section: section_body(section, results[section]) for section in COMMANDS}
    bodies |= {"summary": summary(rows), "machine": machine(results)}
    (folder / CHART).unlink(missing_ok=True)
    if standings := [
        Standings(name, row["_result"])
        for name, part in results["peers"].items()
        for row in part["rows"]
    ]:
        from benchmarks.charts import draw_peers

        (folder / CHART).parent.mkdir(exist_ok=True)
        draw_peers(standings, folder / CHART)
        chart = f"![Rows a second of each loader on each workload]({CHART})"
        bodies["peers"] += f"\n{chart}\n\n{speed_table(standings)}"
    for page in PAGES:
        (folder / page).write_text(filled((DOCS / page).read_text("utf-8"), bodies), "utf-8")
    return folder


def filled(page: str, bodies: dict[str, str]) -> str:
    def section(marked: re.Match) -> str:
        return f"<!-- begin {marked[1]} -->\n\n{bodies[marked[1]]}\n<!-- end {marked[1]} -->"

    return _MARKED.sub(section, page)


def section_body(section: str, parts: dict[str, dict]) -> str:
    """Consecutive rows with the same headings form one table."""
    rows, command = [row for part in parts.values() for row in part["rows"]], COMMANDS[section]
    if not rows:
        return f"This has not been measured on this release. `{command}` measures it.\n"
    blocks = []
    for header, run in groupby(rows, lambda row: isinstance(row, dict) and list(shown(row))):
        if header:
            blocks.append(markdown_table(header, (shown(row).values() for row in run)))
        else:
            blocks += [f"{paragraph}\n" for paragraph in run]
    if failed := [name for name, part in parts.items() if not part["rows"]]:
        blocks.append(f"`{command} --parts {','.join(failed)}` measures the rest.\n")
    return "\n".join(blocks)


def machine(results: dict[str, dict]) -> str:
    found = {part["conditions"]: None for parts in results.values() for part in parts.values()}
    if not found:
        return f"Release {sl.__version__} has not been measured.\n"
    return f"Release {sl.__version__} was measured on {' and on '.join(found)}.\n"
