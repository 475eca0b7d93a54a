"""Measures one topic in this process: `python -m benchmarks.topic TOPIC`.

A topic is a module whose `parts()` gives pairs of a name and a function. The function measures the
part and gives its rows, each a dict from a column's heading to a cell. A row that is a string is a
paragraph, and a key that begins with `_` holds data that no table shows.
"""

import importlib
import os
import sys
import time
import traceback

from benchmarks.conditions import conditions
from benchmarks.figures import shown
from benchmarks.settings import home, setting, variable
from benchmarks.storage import load_results, save_results, scratch


def chosen_parts(names: list[str]) -> list[str]:
    """A name such as `arrays.text` is also chosen by its group, `arrays`."""
    wanted = set(filter(None, setting("parts").split(",")))
    if unknown := wanted - {*names, *(name.split(".")[0] for name in names)}:
        sys.exit(f"--parts: no {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    return [name for name in names if not wanted or wanted & {name, name.split(".")[0]}]


def measure(topic: str) -> None:
    os.environ[variable("work")] = str(home())  # A topic may change HOME.
    os.environ["SHARDLOADER_CACHE"] = str(scratch() / "cache")
    start, failed = time.monotonic(), []
    module = importlib.import_module(f"benchmarks.{topic}")
    section, parts = getattr(module, "SECTION", topic), dict(module.parts())
    names = chosen_parts(list(parts))
    if not setting("parts"):
        save_results(section, {})
    for name in names:
        try:
            rows = list(parts[name]())
        except Exception:
            traceback.print_exc()
            failed.append(name)
            rows = []  # An earlier result of this part is not kept.
        for row in rows:
            cells = [row] if isinstance(row, str) else shown(row).values()
            print(f"{name}:", " | ".join(cells), flush=True)
        result = {"rows": rows, "conditions": conditions()}
        save_results(section, load_results(section) | {name: result})
    print(f"({topic} took {time.monotonic() - start:.0f} s)")
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    measure(sys.argv[1])
