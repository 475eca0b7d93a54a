"""The arrays and groups that a user has opened with h5py or zarr."""

from typing import Any

from shardloader.errors import RefusedError
from shardloader.formats.stores import hdf5, zarr
from shardloader.formats.stores.store import Store


def arrays_of(group: Any) -> dict[str, Any]:
    """The arrays with rows at any depth of a group, by their dotted names."""
    found = zarr.arrays_below(group) if _is_zarr(group) else hdf5.datasets_below(group)
    if linked := [path for path, array in found.items() if array is None]:
        raise RefusedError(
            f"{linked[0]!r} {hdf5.ELSEWHERE}; give a dict of the arrays that are to be read"
        )
    arrays = {path.replace("/", "."): array for path, array in found.items() if array.shape}
    if len(arrays) < sum(bool(array.shape) for array in found.values()):
        raise RefusedError("two arrays of the group have one dotted name; give a dict of arrays")
    return arrays


def store_of(array: Any) -> Store | None:
    """A store whose one array is called "data". None for an array that is read like any other that
    can be sliced: one of zarr 2, or a dataset of objects or with values in other files."""
    if _is_zarr(array):
        return zarr.OpenArray(array) if hasattr(array, "metadata") else None
    plain = not (array.dtype.hasobject or array.is_virtual or array.external)
    return hdf5.OpenDataset(array) if plain else None


def _is_zarr(value: Any) -> bool:
    return hasattr(value, "store")
