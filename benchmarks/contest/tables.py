"""The comparison as Markdown."""

from benchmarks.contest.roster import ENTRANTS
from benchmarks.contest.standings import Standings
from benchmarks.figures import compact, markdown_table, with_spread


def summary_table(everything: list[Standings]) -> str:
    rows = []
    for standings in everything:
        best = standings.best_peer()
        peer = ENTRANTS[best].title if best else "not run"
        name = f"**{standings.name}**: {standings.description}"
        rows.append([name, peer, *standings.ratios().values()])
    return markdown_table(["workload", "best peer", *everything[0].ratios()], rows)


def speed_table(everything: list[Standings]) -> str:
    """Every loader's rows a second in later epochs."""

    def cell(standings: Standings, name: str) -> str:
        if name not in standings.entrants:
            return "failed" if name in standings.result["failures"] else "not run"
        return "\\~" * standings.extrapolated(name) + compact(standings.speed(name))

    versions = {n: own["version"] for s in everything for n, own in s.entrants.items()}
    rows = [
        [f"{entrant.title} ({versions[name]})", *(cell(s, name) for s in everything)]
        for name, entrant in ENTRANTS.items()
        if name in versions
    ]
    rows.append(["*the limit*", *(compact(standings.limit) for standings in everything)])
    return markdown_table(["rows a second", *(s.name for s in everything)], rows)


def workload_table(standings: Standings) -> str:
    """With spreads and settings, for whoever runs the benchmark."""
    result = standings.result
    limit = result["limit"]
    rows = [[f"*limit: {limit['kind']}*", with_spread(limit["samples"]), "", "", ""]]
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
    rows += [[ENTRANTS[name].title, "failed", "", "", ""] for name in result["failures"]]
    header = ["loader", "later epochs, rows/s", "first epoch, rows/s", "setting", "also tried"]
    heading = f"**{standings.name}**: {result['rows']:,} rows; {standings.description}"
    return f"{heading}\n\n{markdown_table(header, rows)}".replace("~", "\\~")


def _setting(setting: dict) -> str:
    shown = {name: value for name, value in setting.items() if name != "vectorised"}
    return ", ".join(f"{name}={value}" for name, value in shown.items())
