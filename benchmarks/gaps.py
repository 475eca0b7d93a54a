"""Each feature beside what a skilled user would write instead.

`--parts` takes groups, such as `arrays`, and single cases, such as `arrays.batch_transform`.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from benchmarks.figures import times
from benchmarks.settings import setting

GROUPS = ["arrays", "tokens", "plans", "files", "full", "pipes", "writing", "tensors", "adapters"]


def parts() -> Iterator[tuple[str, Callable]]:
    """Only the groups that are asked for are imported, since some need a framework."""
    named = {name.split(".")[0] for name in setting("parts").split(",")}
    for group in [group for group in GROUPS if group in named] or GROUPS:
        for name, function in vars(importlib.import_module(f"benchmarks.cases.{group}")).items():
            if hasattr(function, "case"):
                yield f"{group}.{name}", partial(compare, function)


def compare(make_sides: Callable) -> Iterator[dict]:
    case = make_sides.case
    ratio = median(case.ratios(make_sides()))
    yield {"case": case.title, "beside": case.beside, "speed": times(ratio)}
