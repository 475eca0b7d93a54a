"""Flat token files, cut into documents after each end token.

Only where each block begins is kept. A block is searched for its end tokens again when it is read,
which costs little beside reading it, and shows whether the file has changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from shardloader.columns.column import Column, FieldType, Ints, RaggedColumn, offsets_of
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ShardInfo, check_rows, even_blocks, histogram_of
from shardloader.formats.numpy.stored_array import spare_bytes_warning
from shardloader.formats.reader import overlaps
from shardloader.formats.row_lengths import RowLengths, narrowed
from shardloader.formats.shards import check_range, opened
from shardloader.formats.storage.content import CHANGED, Content
from shardloader.formats.tokens import check_megatron_index, token_layout, view_tokens

# Small enough for the comparison's result to stay in the processor's cache.
_SEARCHED_TOKENS = 1 << 20
_READ_TOKENS = 1 << 24


@dataclass(frozen=True)
class TokenFormat:
    """What the user says of flat files. Without `eos`, each token is a row."""

    eos: int | None = None
    dtype: np.dtype[Any] | None = None
    header_bytes: int = 0

    def agrees_with(self, entry: ShardInfo) -> bool:
        """Whether a manifest's entry was made with these settings, or with ones that mean them."""
        assert entry.flat
        dtype, header_bytes, eos = entry.flat
        same_dtype = self.dtype is None or self.dtype.str == dtype
        return eos == self.eos and same_dtype and self.header_bytes in (0, header_bytes)


def describe_flat(path: str, form: TokenFormat, by_row: RowLengths | None = None) -> ShardInfo:
    """With an end token this reads the whole file, adds the histograms, and fills `by_row`."""
    with opened(path, headers_only=form.eos is None) as content:
        offset, count, stored = token_layout(path, content, form.dtype, form.header_bytes)
        check_megatron_index(path, stored)
        nbytes, rows, histograms, unread = count * stored.itemsize, count, [], None
        if form.eos is not None:
            _check_eos(form.eos, stored)
            lengths = np.diff(_search(content, offset, count, stored, form.eos))
            rows = check_rows(len(lengths))
            bounds = offsets_of(even_blocks(rows, nbytes)).tolist()
            histograms = [histogram_of(lengths[start:stop]) for start, stop in pairwise(bounds)]
            if by_row is not None:
                by_row["tokens"] = narrowed(lengths)
        if spare := content.size - offset - nbytes:
            unread = spare_bytes_warning(spare, "the array")
        field = FieldType("dense" if form.eos is None else "ragged", stored.newbyteorder("="))
        return ShardInfo(
            rows,
            content.size,
            nbytes,
            {"tokens": field},
            even_blocks(rows, nbytes),
            sliceable=True,
            lengths={} if form.eos is None else {"tokens": histograms},
            unread=unread,
            flat=(stored.str, offset, form.eos),
        )


def has_eos(path: str, form: TokenFormat) -> bool:
    """This reads only as far as the first end token."""
    assert form.eos is not None
    with opened(path) as content:
        offset, count, stored = token_layout(path, content, form.dtype, form.header_bytes)
        check_megatron_index(path, stored)
        _check_eos(form.eos, stored)
        return any(
            form.eos in view_tokens(content, offset, at, min(at + _SEARCHED_TOKENS, count), stored)
            for at in range(0, count, _SEARCHED_TOKENS)
        )


def block_starts(info: ShardInfo) -> Ints:
    """The token at which each block begins, and the number of all tokens."""
    return offsets_of([int(values @ counts) for values, counts in info.lengths["tokens"]])


def read_documents(
    path: str, start: int, stop: int, form: TokenFormat, info: ShardInfo, starts: Sequence[int]
) -> Column:
    """Documents `start` to `stop`: mapped, unless their bytes must be swapped."""
    assert form.eos is not None
    with opened(path, info) as content:
        offset, count, stored = token_layout(path, content, form.dtype, form.header_bytes)
        if (stored.str, offset, form.eos) != info.flat or count != starts[-1]:
            raise ConfigError(
                "it was indexed with another dtype or header_bytes; give the same, or run "
                "`shardloader index` again"
            )
        check_range(start, stop, info.rows)
        bounds = []
        for block, skip, rows in overlaps(offsets_of(info.blocks).tolist(), start, stop):
            first, last = starts[block : block + 2]
            at = offset + first * stored.itemsize
            found = _search(content, at, last - first, stored, form.eos, ended=last < count)
            if len(found) != info.blocks[block] + 1 or found[-1] != last - first:
                raise DataError(f"its documents are not where they were; {CHANGED}")
            bounds.append(first + found[skip : skip + rows + 1])
        offsets = np.unique(np.concatenate(bounds or [np.zeros(1, np.int64)]))
        tokens = view_tokens(content, offset, int(offsets[0]), int(offsets[-1]), stored)
        return RaggedColumn(content.keep(tokens), offsets - offsets[0])


def _search(
    content: Content, offset: int, count: int, dtype: np.dtype[Any], eos: int, ended: bool = False
) -> Ints:
    """The bounds of the documents. Unless `ended`, what follows the last end token is one too."""
    bounds = [np.zeros(1, np.int64)]
    for start in range(0, count, _READ_TOKENS):
        tokens = view_tokens(content, offset, start, min(start + _READ_TOKENS, count), dtype)
        for at in range(0, len(tokens), _SEARCHED_TOKENS):
            ends = np.flatnonzero(tokens[at : at + _SEARCHED_TOKENS] == dtype.type(eos))
            bounds.append(ends + (start + at + 1))
    found = np.concatenate(bounds)
    return found if ended or found[-1] == count else np.append(found, count)


def _check_eos(eos: int, dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "iu":
        raise ConfigError(f"it holds {dtype}, and documents are cut from whole numbers")
    if eos > np.iinfo(dtype).max:
        raise ConfigError(f"it is read as {dtype}, which cannot hold eos={eos}; check both")
