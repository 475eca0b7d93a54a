import itertools

import numpy as np
import pytest

from shardloader import prepare
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe, read
from shardloader.formats.storage.listing import list_shards
from shardloader.prep.read import chunk


@pytest.fixture
def stored():
    """Reads a folder of shards as {field: list of plain values}."""

    def stored(folder):
        fields = {}
        for shard in list_shards(folder):
            options = ReadOptions()
            rows = describe(shard.path, options).rows
            for name, column in read(shard.path, 0, rows, options).items():
                values = [
                    v.tolist() if isinstance(v, np.ndarray | np.generic) else v for v in column
                ]
                fields.setdefault(name, []).extend(values)
        return fields

    return stored


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def rows_of(tmp_path, write, stored):
    """Prepares one file with this content, and reads the shards back."""
    numbers = itertools.count()

    def rows_of(name, content, **options):
        return stored(prepare(write(name, content), tmp_path / f"out{next(numbers)}", **options))

    return rows_of


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a small file take the path of a large one."""
    monkeypatch.setattr(chunk, "CHUNK_BYTES", 256)
