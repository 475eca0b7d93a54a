"""`--transform`: the user's function, called once for each record, in order, on one thread.

Its results are kept in a store, which the two passes read. So a function that draws random
numbers, or remembers what it has seen, gives both passes the same rows.
"""

import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.columns.column import Column, DenseColumn, as_column
from shardloader.errors import ConfigError, DataError
from shardloader.prep.read import chunk as chunks
from shardloader.prep.read.arrays import as_arrow
from shardloader.prep.read.chunk import Chunk, shown
from shardloader.prep.read.records import chunk_of_records
from shardloader.prep.read.store import ChunkStore
from shardloader.prep.settings import ReadSettings, Transform, fold
from shardloader.sources.item_copy import copy_of

Record = dict[str, Any]


def find_transform(transform: Transform | str) -> tuple[Transform, str]:
    """The function and its name, for a function, `module:function` or `file.py:function`."""
    if callable(transform):
        named = transform if hasattr(transform, "__qualname__") else type(transform)
        return transform, f"{named.__module__}:{named.__qualname__}"
    module, _, function = transform.rpartition(":") if isinstance(transform, str) else ("",) * 3
    if not (module and function):
        raise ConfigError(f"--transform takes module:function, not {shown(transform)}")
    folder, module = os.path.split(module[:-3]) if module.endswith(".py") else ("", module)
    sys.path.insert(0, folder := os.path.abspath(os.path.expanduser(folder)))
    try:
        found = pkgutil.resolve_name(f"{module}:{function}")
    except Exception as error:  # importing runs the user's code
        raise ConfigError(
            f"--transform {transform} cannot be imported ({type(error).__name__}: {error}); give "
            "module:function, for a module that is installed or in the current folder"
        ) from error
    finally:
        sys.path.remove(folder)
    if not callable(found):
        raise ConfigError(f"--transform {transform} is {shown(found)}, and not a function")
    return found, transform


def transform_into(
    store: ChunkStore, transform: Transform, originals: Iterator[Chunk], reading: ReadSettings
) -> int:
    """Store the result for each record. Returns how many records were dropped."""
    dropped = 0
    for number, original in enumerate(originals):
        results = _call(transform, original)
        dropped += original.dropped + original.rows - len(results)
        store.add(number, _chunk_of_results(results, original, reading), list(results))
    return dropped


def _call(transform: Transform, chunk: Chunk) -> dict[int, Record]:
    """The result for each row that is kept."""
    results = {}
    for row, record in enumerate(_records(chunk)):
        try:
            result = transform(record)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__, 2)[-1]
            raise DataError(
                f"{chunk.locate(row)}: the transform raised {type(error).__name__}: {error} "
                f"({frame.filename}, line {frame.lineno}) for {shown(record)}"
            ) from error
        if isinstance(result, Mapping) and result:
            results[row] = copy_of(dict(result))  # the function may reuse an array or a list
        elif result is not None:
            raise DataError(
                f"{chunk.locate(row)}: the transform returned {shown(result)}; return a dict of "
                "fields, or None to drop the record"
            )
    return results


def _records(chunk: Chunk) -> list[Record]:
    if chunk.records is not None:
        return chunk.records
    columns = [
        # Copies, as the function may change an array that is mapped from the input.
        [np.array(v) if isinstance(v, np.ndarray) else v for v in values]
        if isinstance(values, Column)
        else values.to_pylist()
        for values in chunk.columns.values()
    ]
    return [dict(zip(chunk.columns, row, strict=True)) for row in zip(*columns, strict=True)]


def _chunk_of_results(results: dict[int, Record], original: Chunk, reading: ReadSettings) -> Chunk:
    rows, records = list(results), list(results.values())
    order = list(records[0]) if records else []
    as_text = set(map(fold, reading.as_text))
    arrays = {
        name: _array_column([record.pop(name) for record in records], original.columns.get(name))
        for name in order
        if isinstance(name, str)
        and reading.wants(name)
        and fold(name) not in as_text
        and all(isinstance(r.get(name), np.ndarray) and r[name].ndim for r in records)
    }
    made = chunk_of_records(
        records, lambda row: original.locate(rows[row]), reading, chunks.CHUNK_BYTES
    )
    columns = {
        name: _narrowed(values, original.columns.get(name)) for name, values in made.columns.items()
    } | arrays
    in_order = {name: columns[name] for name in order if name in columns} | columns
    return replace(made, columns=in_order, names=(*made.names, *arrays))


def _array_column(arrays: list[Any], before: Any) -> Any:
    """A column of arrays. It is ragged unless they, and the input's field, have one shape."""
    if isinstance(before, DenseColumn) and len({array.shape for array in arrays}) == 1:
        return DenseColumn(np.stack(arrays))
    return as_arrow(as_column(arrays))


def _narrowed(values: Any, before: Any) -> Any:
    """The values in the type of the input's field, if they only came back from Python wider."""
    if not isinstance(before, pa.Array) or values.type == before.type:
        return values
    try:
        if pa.array(before.drop_null()[:100].to_pylist()).type != values.type:
            return values
        narrow = values.cast(before.type)
        back = narrow.cast(values.type)
    except (pa.ArrowException, OverflowError):
        return values
    # NaN equals nothing, itself included, but it prints alike.
    is_same = back.equals(values) or repr(back.to_pylist()) == repr(values.to_pylist())
    return narrow if is_same else values
