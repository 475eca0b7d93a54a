"""Flat token files as a source."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from shardloader.arguments import whole_number
from shardloader.columns.column import Column, DenseColumn, FieldType
from shardloader.columns.dtypes import cast
from shardloader.errors import DataError, RefusedError
from shardloader.formats.documents import TokenFormat, describe_flat
from shardloader.formats.info import ReadOptions, even_blocks
from shardloader.formats.storage.content import errors_with_path
from shardloader.formats.storage.listing import list_shards
from shardloader.formats.storage.patterns import braced
from shardloader.formats.tokens import TOKEN_SUFFIXES, describe_tokens, read_tokens
from shardloader.sources.kinds import Paths, checked_dtype
from shardloader.sources.shard import Shard
from shardloader.sources.source import Contents, Source

_SAMPLED_FILES, _MOST_IN_SHORT_FILES = 64, 0.01


@dataclass(frozen=True)
class Tokens(Source):
    """Long 1-D token files, seen as rows of `length` in the field `tokens`.

    Rows take no notice of where documents end; `Documents` does. What is left at the end of a file
    is not used, and `stats().unused_tokens` counts it. A loader refuses the source if files that
    are shorter than a row hold over 1% of its tokens.

    Args:
        source: A file, folder, glob or URL, or a list of these. A file is a 1-D `.npy`, has an
            llm.c header, or holds raw tokens. A folder means its `.bin` and `.npy` files.
        length: The tokens in a row.
        stride: The tokens from the start of one row to that of the next; by default `length`.
        dtype: The type of raw tokens, such as `"uint16"`. Other files know their own.
        header_bytes: How many bytes come before raw tokens.

    Raises:
        ConfigError: A size is not a whole number, or `dtype` is not a type.

    Example:
        >>> loader = sl.load(sl.Tokens("fineweb/*.bin", 1025, stride=1024), 8, shuffle=True)
    """

    source: Paths
    length: int
    stride: int | None = None
    dtype: Any = None
    header_bytes: int = 0

    def __post_init__(self) -> None:
        check_token_files(self)
        object.__setattr__(self, "length", whole_number(self.length, "length"))
        stride = self.length if self.stride is None else self.stride
        object.__setattr__(self, "stride", whole_number(stride, "stride"))

    def _contents(self, options: ReadOptions) -> Contents:
        files = list_shards(self.source, TOKEN_SUFFIXES)
        shards: list[Shard] = [TokenShard(f.path, f.name, None, self, as_is=f.as_is) for f in files]
        # One token in common is only the last target of one row and the first input of the next.
        return Contents(shards, inseparable="" if self.length - (self.stride or 0) > 1 else None)

    @cached_property
    def _sampled_counts(self) -> list[int]:
        """The tokens of some files from all over the source."""
        files, counts = list_shards(self.source, TOKEN_SUFFIXES), []
        for file in files[:: -(-len(files) // _SAMPLED_FILES)]:
            with suppress(DataError):
                counts.append(describe_tokens(file.path, self.dtype, self.header_bytes)[0])
        return counts

    def _check_short_files(self, path: str, count: int) -> None:
        """A few short files, such as the last of an export, are no worse than the others' ends."""
        counts = self._sampled_counts
        short = sum(own for own in counts if own < self.length)
        if short >= self.length and short > _MOST_IN_SHORT_FILES * sum(counts):
            raise RefusedError(
                f"{path}: its {count:,} tokens are too few for a row of {self.length:,}, and about "
                f"{short / sum(counts):.0%} of all tokens are in such files; join them with "
                "sl.Documents and sl.Concat. To leave them out, " + advice_of_braces(self.source)
            )


def check_token_files(source: Any) -> None:
    """Check and store the arguments that `Tokens` and `Documents` share."""
    paths = source.source
    vars(source).update(
        source=list(paths) if isinstance(paths, Iterator) else paths,  # a glob is read only once
        header_bytes=whole_number(source.header_bytes, "header_bytes", 0),
        dtype=checked_dtype(source.dtype),
    )


def advice_of_braces(source: Paths) -> str:
    if isinstance(source, str | os.PathLike):
        return f"give the source as {braced(os.fspath(source))!r}"
    return "put the last name of each path in braces, as in 'data/{a.bin}'"


@dataclass(frozen=True)
class TokenShard(Shard):
    tokens: Tokens
    cast_to: np.dtype[Any] | None = None

    def read_as(self, schema: Mapping[str, FieldType]) -> Self:
        return replace(self, cast_to=schema["tokens"].dtype)

    def described(self, options: ReadOptions, lengths: bool = False) -> Self:
        tokens = self.tokens
        flat = describe_flat(self.path, TokenFormat(None, tokens.dtype, tokens.header_bytes))
        if 0 < flat.rows < tokens.length and not self.as_is:
            tokens._check_short_files(self.path, flat.rows)
        rows = max((flat.rows - tokens.length) // (tokens.stride or 1) + 1, 0)
        schema = {"tokens": replace(flat.schema["tokens"], shape=(tokens.length,))}
        blocks = even_blocks(rows, flat.data_bytes)
        return replace(self, info=replace(flat, rows=rows, schema=schema, blocks=blocks, flat=None))

    @property
    def unused_tokens(self) -> int:
        if not ((info := self.info) and info.data_bytes):
            return 0
        used = info.rows and (info.rows - 1) * (self.tokens.stride or 1) + self.tokens.length
        return info.data_bytes // np.dtype(info.schema["tokens"].dtype).itemsize - used

    def read(self, start: int, stop: int, options: ReadOptions) -> dict[str, Column]:
        for stamp in self.stamps():
            stamp.check()
        tokens, stride = self.tokens, self.tokens.stride or 1
        end = (stop - 1) * stride + tokens.length
        run = read_tokens(self.path, start * stride, end, tokens.dtype, tokens.header_bytes)
        if self.cast_to is not None:
            with errors_with_path(self.path):
                run = cast(run, self.cast_to, "tokens")
        rows = np.lib.stride_tricks.sliding_window_view(run, tokens.length)[::stride]
        return {"tokens": DenseColumn(rows)}

    def identity(self) -> list[object]:
        return [[self.tokens.length, self.tokens.stride]]
