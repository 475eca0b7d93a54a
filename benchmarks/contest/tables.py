"""The comparison as Markdown."""

from benchmarks.contest.roster import ENTRANTS, OURS
from benchmarks.contest.standings import Standings
from benchmarks.figures import compact, markdown_table, with_spread


def summary_table(everything: list[Standings]) -> str:
    rows = []
    for standings in everything:
        ours = compact(standings.speed(OURS)) if OURS in standings.entrants else "failed"
        best = standings.best_peer()
        peer = f"{ENTRANTS[best].title}, {compact(standings.speed(best))}" if best else "not run"
        rows.append([standings.name, ours, peer, *standings.ratios().values()])
    return markdown_table(["workload", "rows/s", "best peer", *everything[0].ratios()], rows)


def workload_table(standings: Standings) -> str:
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
    heading = f"**{standings.name}**: {result['rows']:,} rows; {standings.workload.description}"
    return f"{heading}\n\n{markdown_table(header, rows)}".replace("~", "\\~")


def _setting(setting: dict) -> str:
    shown = {name: value for name, value in setting.items() if name != "vectorised"}
    return ", ".join(f"{name}={value}" for name, value in shown.items())
