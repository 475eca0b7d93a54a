"""Generated data, which is kept between runs, and results."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.settings import home, scaled

_KEPT = "data"


def run_folder() -> Path:
    """Smoke tests have a folder of their own, so that they never replace real results."""
    return home() / scaled("full", "quick")


def kept(work: Path, name: str, build: Callable[[Path], object]) -> Path:
    """A folder that `build` fills the first time. An interrupted build is started again."""
    folder = work / _KEPT / name
    done = folder.with_name(folder.name + ".done")
    if not (done.exists() and folder.is_dir()):
        done.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build(folder)
        done.touch()
    return folder


def clear_scratch(work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    for path in work.iterdir():
        if path.is_file() or path.is_symlink():
            path.unlink()
        elif path.name != _KEPT:
            shutil.rmtree(path)


def save_result(name: str, result: dict) -> None:
    path = run_folder() / "results" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1), "utf-8")


def load_result(name: str) -> dict | None:
    path = run_folder() / "results" / f"{name}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else None
