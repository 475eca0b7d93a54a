"""Records that are Python dicts, as a chunk."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from numbers import Number
from typing import Any

import pyarrow as pa

from shardloader.errors import DataError
from shardloader.prep.advice import type_flag
from shardloader.prep.read.chat_fields import as_json, chat_json
from shardloader.prep.read.chunk import Chunk, chunk_of, first_failure, no_value, shown
from shardloader.prep.settings import ReadSettings, fold

CELLS_A_BYTE = 4  # a table has a cell for each key in each record, whether that has the key or not
CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_LISTS = {list, tuple}


def chunk_of_records(
    nested: list[Any], locate: Callable[[int], str], reading: ReadSettings, nbytes: int
) -> Chunk:
    """A chunk of these records, in which nested objects get dotted names.

    `nbytes` is the size of their input, and limits how many cells the table may have.
    """
    as_text = set(map(fold, reading.as_text))
    records = [dict(_flatten(record, "", as_text, reading.chat_keys)) for record in nested]
    names = Counter(name for record in records for name in record)
    wanted = list(filter(reading.wants, names))
    if len(wanted) * len(records) > CELLS_A_BYTE * nbytes:
        _check_gaps(records, {name: names[name] for name in wanted}, reading, locate)
    for name in wanted:
        if not _fits(name):
            row = next(row for row, record in enumerate(records) if name in record)
            raise _lone_surrogate(locate(row), f"the name {name!r}")
    columns = {
        name: _column(name, [record.get(name) for record in records], locate) for name in wanted
    }
    chunk = chunk_of(pa.table(columns), locate, reading)
    counts = Counter[str]()
    for name in wanted:
        counts[fold(name)] += names[name]
    return Chunk(chunk.columns, len(records), locate, tuple(names), key_counts=counts)


def _check_gaps(
    records: list[dict[str, Any]],
    counts: dict[str, int],
    reading: ReadSettings,
    locate: Callable[[int], str],
) -> None:
    """Refuse a key that most records lack, before a table of nulls is built for many such keys."""
    filled = set(map(fold, reading.filled))
    for name, count in counts.items():
        if 2 * count < len(records) and fold(name) not in filled:
            row = next(row for row, record in enumerate(records) if name not in record)
            parent = name.rpartition(".")[0]
            raise DataError(
                f"{locate(row)}: field {name!r}, one of {len(counts):,} keys: {no_value(name)}"
                + (f", or keep the object as JSON with {type_flag(parent)}" if parent else "")
            )


def _flatten(
    record: Mapping[str, Any], prefix: str, as_text: set[str], chats: frozenset[str]
) -> Iterator[tuple[str, Any]]:
    """The record's values by dotted name.

    The fields of `as_text` are kept as JSON, and those of `chats` where they hold a part of a chat.
    """
    for key, value in record.items():
        name = f"{prefix}{key}"
        if as_text and fold(name) in as_text and not isinstance(value, str | None):
            yield name, as_json(value)
        elif (
            chats and fold(name) in chats and isinstance(text := chat_json(fold(name), value), str)
        ):
            yield name, text
        elif isinstance(value, dict):
            yield from _flatten(value, name + ".", as_text, chats)
        else:
            yield name, value


def _column(name: str, values: list[Any], locate: Callable[[int], str]) -> pa.Array:
    try:
        return _convert(values)
    except CONVERSION_ERRORS:
        row, _ = first_failure(_convert, values, CONVERSION_ERRORS)
    value = values[row]
    if dict in _kinds([value]):
        raise DataError(
            f"{locate(row)}: field {name!r} is a list of records, which a shard cannot store; "
            f"keep it as JSON with {type_flag(name)} or choose other fields with --fields"
        )
    if isinstance(value, str) and not _fits(value):
        raise _lone_surrogate(locate(row), f"field {name!r}")
    earlier = next((v for v in values[:row] if v is not None), None)
    clash = (
        f"which fits no {'64-bit' if _kinds([value]) == {int} else 'stored'} type"
        if not _fits(value)
        else f"where earlier rows hold values like {shown(earlier)}"
    )
    raise DataError(
        f"{locate(row)}: field {name!r} is {shown(value)}, {clash}; mend it, keep the field as "
        f"text with {type_flag(name)} or choose other fields with --fields"
    )


def _kinds(values: list[Any]) -> set[type]:
    """The types of the values, or for lists, of their items at any depth."""
    found: set[type] = set()
    while (kinds := set(map(type, values))) & _LISTS:
        found |= kinds - _LISTS
        values = list(chain.from_iterable(value for value in values if type(value) in _LISTS))
    return found | kinds


def _lone_surrogate(place: str, what: str) -> DataError:
    return DataError(
        f"{place}: {what} holds half of a surrogate pair, which is no character; "
        "mend the \\u escape"
    )


def _convert(values: list[Any]) -> pa.Array:
    kinds = _kinds(values)
    if dict in kinds:
        raise TypeError("pyarrow would make a column of each key of these records")
    if bool in kinds and any(issubclass(kind, Number) for kind in kinds - {bool}):
        raise TypeError("pyarrow would count true as 1.0")
    if {int, float} <= kinds:  # pyarrow refuses any integer past 2**53, even an exact one
        values = [float(v) if type(v) is int and float(v) == v else v for v in values]
    return pa.array(values)


def _fits(value: Any) -> bool:
    return first_failure(_convert, [value], CONVERSION_ERRORS)[1] is None
