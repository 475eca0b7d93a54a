import gc
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The folder of public sample files, which are not part of the project.
SAMPLES = os.environ.get("SHARDLOADER_SAMPLES")
WHOLE_PROGRAMS = re.compile(r"frameworks/|test_(examples|docs|benchmarks|check_gpu|soak)\.py")

# The tests keep all cores busy, so the threads of torch and NumPy would only wait for each other.
os.environ.update(MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def pytest_configure():
    if SAMPLES and not Path(SAMPLES).is_dir():
        raise pytest.UsageError(f"SHARDLOADER_SAMPLES is {SAMPLES!r}, which is not a folder")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and tests stay to the end, so the garbage collector need not look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    """Without the sample files, leave out the tests that read them. Files with few tests go last,
    except those that run whole programs, for which the other workers would have to wait."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (not WHOLE_PROGRAMS.search(item.nodeid), -counts[item.path]))
    if not SAMPLES:
        config.hook.pytest_deselected(items=[i for i in items if "public_data" in i.fixturenames])
        items[:] = [item for item in items if "public_data" not in item.fixturenames]


@pytest.fixture(scope="session")
def public_data(pytestconfig):
    return pytestconfig.invocation_params.dir / SAMPLES


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDLOADER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def script(tmp_path):
    """Start a program as a user would, with no main guard. It is killed if it outlives the test."""
    started = []

    def start(source, *args, prefix=(), **options):
        path = tmp_path / f"script_{len(started)}.py"
        path.write_text(textwrap.dedent(source))
        command = [*prefix, sys.executable, str(path), *map(str, args)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(command, text=True, cwd=tmp_path, **pipes, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_script(script):
    """Run a program that must exit with 0 and nothing on stderr, and give what it printed."""

    def run(*args, **options):
        process = script(*args, **options)
        out, err = process.communicate(timeout=150)
        assert (process.returncode, err) == (0, "")
        return out.strip()

    return run


@pytest.fixture(scope="session")
def run_with_frameworks(tmp_path_factory):
    """Run a file that must exit with 0, in a process in which torch, transformers and Lightning are
    already imported. Give what it printed. Keywords are variables of its environment."""
    command = [sys.executable, Path(__file__).with_name("preloaded.py")]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    out, err = (tmp_path_factory.mktemp("program") / name for name in ("stdout", "stderr"))

    def run(path, *args, cwd, **environment):
        job = {"argv": [path, *args], "folder": cwd, "stdout": out, "stderr": err}
        print(json.dumps({**job, "environment": environment}, default=str), file=server.stdin)
        server.stdin.flush()
        group, code = int(server.stdout.readline()), None
        try:
            code = int(server.stdout.readline())
        finally:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
            if code is None:  # the test's time is up, and the next must not get this answer
                server.stdout.readline()
        assert code == 0, err.read_text()[-6000:]
        return out.read_text()

    with subprocess.Popen(command, text=True, **pipes) as server:
        yield run
