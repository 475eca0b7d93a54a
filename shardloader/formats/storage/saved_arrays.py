"""The files in which tar indexes and listings are kept: an .npz of arrays, with a JSON header."""

import io
import json
from collections.abc import Iterable, Mapping
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.numpy.stored_array import read_header

INDEX_FOLDER = ".shardloader"
"""Where `shardloader index` puts them. It is hidden, so that no source takes them for data."""
MAX_SAVED_BYTES = 8 << 30
VERSION = 1


def write_arrays(file: IO[bytes], header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    text = json.dumps({"version": VERSION, **header}).encode()
    np.savez(file, header=np.frombuffer(text, np.uint8), **arrays)


def read_arrays(
    path: str, source: str | bytes, names: Iterable[str]
) -> tuple[dict[str, Any], list[NDArray[Any]]]:
    """The header and these arrays, from a local file or from the bytes of the file `path`."""
    try:
        with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
            saved = ZipFile(file)
            nbytes = sum(member.file_size for member in saved.infolist())
            ReadOptions(max_bytes=MAX_SAVED_BYTES).check_budget("it", nbytes, "it is too large")
            header = json.loads(_array(saved, "header").tobytes())
            if header["version"] <= VERSION:
                return header, [_array(saved, name) for name in names]
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A damaged zip fails in many ways.
        raise damaged_index(path, error) from None
    raise DataError(
        f"{path}: it has format version {header['version']}, and this release reads version "
        f"{VERSION}; upgrade shardloader"
    )


def _array(saved: ZipFile, name: str) -> NDArray[Any]:
    """`np.load` is not safe on threads; see `stored_array.py`."""
    data = saved.read(f"{name}.npy")
    dtype, shape, _, start = read_header(lambda count: data[:count], name)
    return np.frombuffer(data, dtype, offset=start).reshape(shape)


def damaged_index(path: str, cause: object) -> DataError:
    return DataError(
        f"{path}: this index is damaged ({str(cause)[:200]}); "
        "delete it, or write it again with `shardloader index`"
    )
