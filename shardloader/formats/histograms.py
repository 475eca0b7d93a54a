"""Length histograms as a manifest holds them: packed, since a corpus has millions of numbers."""

import base64
from binascii import a2b_base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from shardloader.columns import offsets_of
from shardloader.errors import DataError
from shardloader.formats.info import Histogram

# Far above any real length or count, and low enough that sums of them cannot wrap around.
_LARGEST = 1 << 48


def pack(blocks: list[Histogram]) -> dict[str, Any]:
    parts = [values for values, _ in blocks] + [counts for _, counts in blocks]
    numbers = np.concatenate([np.zeros(0, np.int64), *parts])
    width = np.min_scalar_type(int(numbers.max(initial=0))).itemsize
    packed = base64.b64encode(numbers.astype(f"<u{width}").tobytes()).decode()
    return {"sizes": [len(values) for values, _ in blocks], "width": width, "packed": packed}


class PackedHistograms(Mapping[str, list[Histogram]]):
    """Unpacks and checks a field's histograms when they are first asked for."""

    def __init__(
        self, packed: dict[str, Any], blocks: tuple[int, ...], damaged: Callable[[str], DataError]
    ) -> None:
        self._packed = packed
        self._blocks = blocks
        self._damaged = damaged
        self._unpacked: dict[str, list[Histogram]] = {}

    def __getitem__(self, field: str) -> list[Histogram]:
        if field not in self._unpacked:
            entry = self._packed[field]
            try:
                self._unpacked[field] = _unpack(self._blocks, **entry)
            except (ValueError, TypeError) as error:
                raise self._damaged(f"a histogram of {field!r} is wrong: {error}") from None
        return self._unpacked[field]

    def __contains__(self, field: object) -> bool:
        return field in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedHistograms, (self._packed, self._blocks, self._damaged)


def unpack_small(histograms: Iterable[object], field: str) -> None:
    """Unpack at once those of one block of small numbers, which is several times quicker for a
    corpus of tiny shards. If any is wrong, all are left to be unpacked and checked one by one."""
    with suppress(ValueError, TypeError, KeyError):
        small = [
            each
            for each in histograms
            if type(each) is PackedHistograms
            and len(each._blocks) == 1
            and each._packed[field]["width"] <= 2
        ]
        for width in (1, 2):
            group = [each for each in small if each._packed[field]["width"] == width]
            parts = [a2b_base64(each._packed[field]["packed"]) for each in group]
            sizes = np.array([len(part) / (2 * width) for part in parts])
            if (
                not group
                or [each._packed[field]["sizes"] for each in group] != sizes[:, None].tolist()
            ):
                continue
            numbers = np.frombuffer(b"".join(parts), f"<u{width}").astype(np.int64)
            bounds = offsets_of(np.repeat(sizes, 2).astype(np.int64))
            rows = np.diff(offsets_of(numbers)[bounds])[1::2].tolist()
            if rows == [each._blocks[0] for each in group]:
                halves = map(numbers.__getitem__, starmap(slice, pairwise(bounds.tolist())))
                for each in group:
                    each._unpacked[field] = [(next(halves), next(halves))]


def _unpack(blocks: tuple[int, ...], sizes: list[int], width: int, packed: str) -> list[Histogram]:
    if width not in (1, 2, 4, 8) or any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError("its sizes are not counts")
    numbers = np.frombuffer(base64.b64decode(packed), f"<u{width}")
    bounds = [0, *accumulate(sizes)]
    if len(numbers) != 2 * bounds[-1] or (width == 8 and (numbers > _LARGEST).any()):
        raise ValueError("its numbers do not match its sizes")
    values, counts = numbers.astype(np.int64).reshape(2, bounds[-1])
    if tuple(np.add.reduceat(counts, bounds[:-1]).tolist() if sizes else ()) != blocks:
        raise ValueError("it does not count the rows of its block")
    return [(values[start:stop], counts[start:stop]) for start, stop in pairwise(bounds)]
