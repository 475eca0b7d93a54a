"""The files in which tar indexes and listings are kept: an .npz of arrays, with a JSON header."""

import io
import json
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import DataError
from shardloader.formats.info import ReadOptions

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
        with (
            open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file,
            np.load(file, allow_pickle=False) as saved,
        ):
            nbytes = sum(member.file_size for member in saved.zip.infolist())
            ReadOptions(max_bytes=MAX_SAVED_BYTES).check_budget("it", nbytes, "it is too large")
            header = json.loads(saved["header"].tobytes())
            if header["version"] <= VERSION:
                return header, [saved[name] for name in names]
    except (OSError, MemoryError):
        raise
    except Exception as error:  # A damaged zip fails in many ways.
        raise damaged_index(path, error) from None
    raise DataError(
        f"{path}: it has format version {header['version']}, and this release reads version "
        f"{VERSION}; upgrade shardloader"
    )


def damaged_index(path: str, cause: object) -> DataError:
    return DataError(
        f"{path}: this index is damaged ({str(cause)[:200]}); "
        "delete it, or write it again with `shardloader index`"
    )
