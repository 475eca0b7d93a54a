"""Generated data, which is kept between runs, scratch files, and results."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import shardloader as sl
from benchmarks.settings import home, scaled


def run_folder() -> Path:
    """Smoke tests have a folder of their own, so that they never replace real results."""
    folder = home() / scaled("full", "quick")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def kept(name: str, build: Callable[[Path], object]) -> Path:
    """A folder that `build` fills the first time. An interrupted build is started again."""
    folder = run_folder() / "work" / "data" / name
    done = folder.with_name(folder.name + ".done")
    if not (done.exists() and folder.is_dir()):
        done.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build(folder)
        done.touch()
    return folder


@cache
def scratch() -> Path:
    """A folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="scratch-", dir=run_folder())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _results_file(section: str) -> Path:
    """Each release has its own results, so that no page shows the figures of another."""
    return run_folder() / "results" / sl.__version__ / f"{section}.json"


def load_results(section: str) -> dict[str, dict]:
    """By part, in the order in which they were first measured."""
    path = _results_file(section)
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def save_results(section: str, results: dict[str, dict]) -> None:
    path = _results_file(section)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(results, indent=1), "utf-8")
    draft.replace(path)
