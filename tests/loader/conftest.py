import numpy as np
import psutil
import pytest

import shardloader as sl
from shardloader.formats.info import ReadOptions
from shardloader.formats.manifest import write_manifest
from shardloader.formats.shards import describe
from shardloader.plan.position import digest


@pytest.fixture(scope="session")
def write(tmp_path_factory):
    """Shards of these sizes. Row n has the label n, and `length(n)` ids that count up from n."""

    def write(sizes, length=lambda n: n * 7 % 23, start=0, manifest=True):
        folder = tmp_path_factory.mktemp("shards")
        for number, size in enumerate(sizes):
            labels = np.arange(start, start := start + size)
            rows = [np.arange(n, n + length(n), dtype=np.int32) for n in labels]
            members = {
                "ids.values": np.concatenate([np.empty(0, np.int32), *rows]),
                "ids.offsets": np.cumsum([0, *map(len, rows)]),
                "label": labels,
            }
            np.savez(folder / f"s{number}.npz", **members)
        if manifest:
            infos = {
                p.name: describe(str(p), ReadOptions(), lengths=True) for p in folder.iterdir()
            }
            write_manifest(str(folder), infos)
        return folder

    return write


@pytest.fixture(scope="session")
def corpus(write):
    """500 rows. No test may change it."""
    return write([120, 0, 7, 200, 173])


@pytest.fixture(scope="session")
def plain():
    """Batches as nested lists, which compare with ==."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, list | tuple | sl.DatasetLoader) or hasattr(value, "__next__"):
            return [plain(item) for item in value]
        return value

    return plain


@pytest.fixture(scope="session")
def column():
    """One field of all batches, end to end."""
    return lambda batches, name="label": [v for b in batches for v in np.ravel(b[name]).tolist()]


@pytest.fixture
def workers():
    """The processes started since the test began, oldest first."""
    before = set(psutil.Process().children())
    return lambda: sorted(set(psutil.Process().children()) - before, key=lambda child: child.pid)


@pytest.fixture
def in_grouped_order():
    """Load into a fresh, shuffled loader the state that release 0.2.0 would have saved for it."""

    def restored(loader):
        state = {key: value for key, value in loader.state_dict().items() if key != "check"}
        state["settings"]["shuffle"] = True
        loader.load_state_dict({**state, "check": digest(state)})
        return loader

    return restored
