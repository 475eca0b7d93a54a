"""A loader's shards are unmapped when it is closed, with no help from the garbage collector."""

import gc
import time
from pathlib import Path

import numpy as np
import pytest

import shardloader as sl


@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("window", [None, 4096], ids=["one window", "several"])
def test_closing_unmaps_the_shards(tmp_path, window, workers):
    def mapped():
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.zeros((8192, 4), np.float32))
    gc.disable()
    try:
        with sl.load(tmp_path, 512, shuffle=True, window=window, workers=workers) as loader:
            assert {mapped() for _ in loader} >= {True}
        deadline = time.monotonic() + 3  # A thread may still be ending its task.
        while mapped() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not mapped()
    finally:
        gc.enable()
