"""NumpyDataset: an .npy or .npz file as a dataset."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import DenseColumn
from shardloader.columns.datasets import ArrayDataset
from shardloader.errors import ConfigError, DataError
from shardloader.formats.arrow.ipc_index import FILE_MAGIC, STREAM_MAGIC
from shardloader.formats.info import ReadOptions, check_unread, some_of
from shardloader.formats.numpy.reader import NumpyReader
from shardloader.formats.shards import NUMPY_STARTS, no_shard, opened
from shardloader.formats.storage.file_systems import locate

# Files are always mapped where they can be, and Python 2 pickles and long headers always load.
_NEEDLESS = ("mmap_mode", "fix_imports", "encoding", "max_header_size")


class NumpyDataset(ArrayDataset):
    """An .npy or .npz file as a dataset, for the `dataset_fn` of a `DatasetLoader`.

    A row is a row of the .npy file's array, or a tuple of the rows of the .npz file's members in
    sorted key order. Members with no dimensions are metadata, which only `get_field` gives.

    Args:
        filename: The file's path or URL.
        allow_pickle: Whether to read pickled objects, which can run code.
        **kwargs: The other keywords of `np.load`, which are accepted and have no effect.

    Raises:
        ConfigError: A keyword is not one of `np.load`.
        DataError: The file is missing, damaged or of another format, or needs `allow_pickle`.

    Example:
        >>> np.savez("part.npz", x=np.ones((3, 2)), y=np.arange(3))
        >>> dataset = sl.NumpyDataset("part.npz")
        >>> x, y = dataset[0]
        >>> len(dataset), dataset.keys
        (3, ['x', 'y'])
    """

    def __init__(
        self, filename: str | os.PathLike[str], *, allow_pickle: bool = False, **kwargs: Any
    ) -> None:
        if unknown := [name for name in kwargs if name not in _NEEDLESS]:
            raise ConfigError(f"NumpyDataset takes np.load's keywords, not {some_of(unknown)}")
        _, self._path = locate(filename)
        options = ReadOptions(allow_pickle=allow_pickle)
        with opened(self._path) as content:
            if (start := content.head(32)).startswith((b"PAR1", FILE_MAGIC, STREAM_MAGIC)):
                raise DataError("NumpyDataset reads .npy and .npz files; use sl.load for this one")
            if not start.startswith(NUMPY_STARTS):
                raise no_shard(start)
            reader = NumpyReader(content, options, split_records=False)
            columns = reader.read(0, reader.rows)
            self._metadata = reader.metadata()
        check_unread(self._path, reader.unread())
        self._by_key = {key: columns[key] for key in sorted(columns)}
        super().__init__(*self._by_key.values())
        self.names = None if reader.bare else tuple(self._by_key)

    @property
    def keys(self) -> list[str] | None:
        """The names of a row's items, or None for an .npy file."""
        return None if self.names is None else list(self.names)

    def get_field(self, field: str) -> NDArray[Any]:
        """Get one whole member of an .npz file.

        Args:
            field: The member's key.

        Returns:
            Its array. Ragged rows and text come as an array of objects.

        Raises:
            ConfigError: The file has no such member.

        Example:
            >>> np.savez("part.npz", x=np.ones((3, 2)), y=np.arange(3))
            >>> sl.NumpyDataset("part.npz").get_field("y")
            array([0, 1, 2])
        """
        if field in self._metadata:
            return self._metadata[field]
        if field not in self._by_key:
            known = some_of([*self._by_key, *self._metadata])
            raise ConfigError(f"{self._path}: there is no field {field!r}; the fields are {known}")
        column = self._by_key[field]
        if isinstance(column, DenseColumn):
            return column.array
        return np.fromiter(column.take(np.arange(len(column))), object, len(column))
