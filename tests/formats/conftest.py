import numpy as np
import pytest

from shardloader.formats import ReadOptions, describe, read


@pytest.fixture
def read_all():
    """Reads a whole shard, and checks that its columns are what `describe` said they are."""

    def read_all(path, **options):
        options = ReadOptions(**options)
        info = describe(str(path), options)
        columns = read(str(path), 0, info.rows, options, info)
        assert {name: column.type for name, column in columns.items()} == info.schema
        assert all(len(column) == info.rows for column in columns.values())
        assert sum(info.blocks) == info.rows
        return columns

    return read_all


@pytest.fixture
def rows_of(read_all):
    """A whole shard as lists of plain Python values."""

    def plain(value):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    def rows_of(path, **options):
        return {name: list(map(plain, rows)) for name, rows in read_all(path, **options).items()}

    return rows_of
