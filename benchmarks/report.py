"""Renders saved results into docs/benchmarks.md, between its markers, and docs/images/."""

import ast
import re
from pathlib import Path

from benchmarks.contest.standings import saved_standings
from benchmarks.contest.tables import speed_table, summary_table
from benchmarks.figures import markdown_table
from benchmarks.settings import CHECKOUT, scaled
from benchmarks.storage import load_result, run_folder

PAGE = CHECKOUT / "docs" / "benchmarks.md"


def render(topics: list[str]) -> Path:
    """A topic without a result keeps what the page has. A smoke test writes to a copy."""
    page = scaled(PAGE, run_folder() / PAGE.name)
    images = page.parent / "images"
    images.mkdir(parents=True, exist_ok=True)
    text = PAGE.read_text("utf-8")
    results: list[dict] = []
    if everything := saved_standings():
        from benchmarks.charts import draw_peers

        draw_peers(everything, images / "peers.png")
        chart = "![Rows a second of each loader on each workload](images/peers.png)"
        results += [standings.result for standings in everything]
        tables = f"{summary_table(everything)}\n{speed_table(everything)}"
        text = with_section(text, "peers", f"{chart}\n\n{tables}")
    for topic in topics:
        if topic == "peers" or not (result := load_result(topic)):
            continue
        body = markdown_table(["what", "figure"], (row[:2] for row in result["rows"]))
        if topic == "training":
            from benchmarks.charts import draw_training

            draw_training(result["rows"], images / "training.png")
            body = (
                f"![Real tokens trained a second with each recipe](images/training.png)\n\n{body}"
            )
        text = with_section(text, topic, body)
        results.append(result)
    if machines := " and on ".join(dict.fromkeys(result["conditions"] for result in results)):
        text = with_section(text, "machine", f"Measured on {machines}.\n")
    page.write_text(text, "utf-8")
    return page


def with_section(text: str, name: str, body: str) -> str:
    """A topic that the page has no markers for is added at its end."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    if begin not in text:
        text += f"\n## {_title(name)}\n\n{begin}\n{end}\n"
    pattern = re.compile(f"{re.escape(begin)}.*?{re.escape(end)}", re.DOTALL)
    return pattern.sub(lambda _: f"{begin}\n\n{body}\n{end}", text)


def _title(topic: str) -> str:
    source = Path(__file__).with_name(f"{topic}.py").read_text("utf-8")
    return (ast.get_docstring(ast.parse(source)) or topic).splitlines()[0].rstrip(".")
