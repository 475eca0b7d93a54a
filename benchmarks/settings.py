"""What a run was asked for. It travels in the environment, so that child processes agree."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
#: Public sample files, which are not part of the project.
SAMPLES = Path(os.environ.get("SHARDLOADER_SAMPLES") or CHECKOUT / "samples")
PUBLIC_TEXT = SAMPLES / "text"
_PREFIX = "SHARDLOADER_BENCHMARK_"


def variable(name: str) -> str:
    return _PREFIX + name.upper()


def setting(name: str) -> str:
    return os.environ.get(variable(name), "")


def chosen(name: str, known: list[str]) -> list[str]:
    """Those of `known` that the setting lists, in their own order; all, if it lists none."""
    wanted = set(filter(None, setting(name).split(",")))
    if unknown := sorted(wanted - set(known)):
        raise SystemExit(f"--{name}: no {', '.join(unknown)}; choose from {', '.join(known)}")
    return [each for each in known if each in wanted or not wanted]


def home() -> Path:
    """Where data and results are kept between runs."""
    return Path(setting("work") or Path.home() / ".cache" / "shardloader-benchmark").absolute()


def scaled(full, quick):
    """`quick` in a smoke test, whose figures mean nothing, and `full` otherwise."""
    return quick if setting("quick") else full


def rounds() -> int:
    """How many times each figure is measured, in turn with those it is compared to."""
    return int(setting("rounds") or scaled(3, 1))
