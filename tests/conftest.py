import os
import subprocess
import sys
import textwrap
from collections import Counter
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
WHOLE_PROGRAMS = {"test_framework_examples.py", "test_benchmarks.py"}


def pytest_configure():
    if SAMPLES and not Path(SAMPLES).is_dir():
        raise pytest.UsageError(f"SHARDLOADER_SAMPLES is {SAMPLES!r}, which is not a folder")


def pytest_collection_modifyitems(config, items):
    """Without the sample files, leave out the tests that read them. Files with few tests go last,
    except those that run whole programs, for which the other workers would have to wait."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in WHOLE_PROGRAMS, -counts[item.path]))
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
