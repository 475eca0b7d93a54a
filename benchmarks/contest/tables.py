"""The comparison as Markdown."""

from benchmarks.contest.roster import ENTRANTS
from benchmarks.contest.standings import Standings
from benchmarks.figures import compact, markdown_table, times, with_spread


def summary_row(standings: Standings) -> dict[str, str]:
    return {
        "workload": f"*{standings.name}*: {standings.description}",
        "best peer": ENTRANTS[standings.best_peer()].title,
        "later epochs": times(standings.lead()),
        "first epoch": times(standings.lead("first")),
    }


def speed_table(everything: list[Standings]) -> str:
    """Rows a second in later epochs, of the loaders that ran on all these workloads."""

    def cell(standings: Standings, name: str) -> str:
        return "\\~" * standings.extrapolated(name) + compact(standings.speed(name))

    rows = [
        [f"{entrant.title} ({everything[0].entrants[name]['version']})"]
        + [cell(standings, name) for standings in everything]
        for name, entrant in ENTRANTS.items()
        if all(name in standings.entrants for standings in everything)
    ]
    return markdown_table(["rows a second", *(s.name for s in everything)], rows)


def workload_table(standings: Standings) -> str:
    """With spreads and settings, for whoever runs the benchmark."""
    result = standings.result
    rows = []
    for name in standings.ranking():
        entrant, mark = standings.entrants[name], "~" * standings.extrapolated(name)
        rejected = (f"{_setting(s)}: {compact(speed)}" for s, speed in entrant["rejected"])
        rows.append(
            [
                f"{ENTRANTS[name].title} ({entrant['version']})",
                *(mark + with_spread(standings.samples(name, e)) for e in ("later", "first")),
                _setting(entrant["setting"]),
                "; ".join(rejected),
            ]
        )
    header = ["loader", "later epochs, rows/s", "first epoch, rows/s", "setting", "also tried"]
    heading = f"**{standings.name}**: {result['rows']:,} rows; {standings.description}"
    return f"{heading}\n\n{markdown_table(header, rows)}".replace("~", "\\~")


def _setting(setting: dict) -> str:
    shown = {name: value for name, value in setting.items() if name != "vectorised"}
    return ", ".join(f"{name}={value}" for name, value in shown.items())
