"""Flat token files as a source."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shardloader.arguments import whole_number
from shardloader.columns.casts import cast
from shardloader.columns.column import Column, DenseColumn, FieldType
from shardloader.formats.info import ReadOptions, ShardInfo, even_blocks
from shardloader.formats.storage.content import errors_with_path
from shardloader.formats.storage.listing import list_shards
from shardloader.formats.tokens import TOKEN_SUFFIXES, describe_tokens, read_tokens
from shardloader.sources.kinds import Paths, checked_dtype
from shardloader.sources.shard import Shard
from shardloader.sources.source import Contents, Source


@dataclass(frozen=True)
class Tokens(Source):
    """Long 1-D token files, seen as rows of `length` in the field `tokens`.

    Rows take no notice of where documents end; `Documents` does. What is left at the end of a file
    is not used.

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
        object.__setattr__(self, "length", whole_number(self.length, "length"))
        stride = self.length if self.stride is None else self.stride
        object.__setattr__(self, "stride", whole_number(stride, "stride"))
        object.__setattr__(self, "header_bytes", whole_number(self.header_bytes, "header_bytes", 0))
        object.__setattr__(self, "dtype", checked_dtype(self.dtype))

    def _contents(self) -> Contents:
        files = list_shards(self.source, TOKEN_SUFFIXES)
        return Contents([TokenShard(file.path, file.name, None, self) for file in files])


@dataclass(frozen=True)
class TokenShard(Shard):
    tokens: Tokens
    cast_to: np.dtype[Any] | None = None

    def read_as(self, schema: Mapping[str, FieldType]) -> Self:
        return replace(self, cast_to=schema["tokens"].dtype)

    def described(self, options: ReadOptions, lengths: bool = False) -> Self:
        tokens = self.tokens
        count, dtype, size = describe_tokens(self.path, tokens.dtype, tokens.header_bytes)
        rows = max((count - tokens.length) // (tokens.stride or 1) + 1, 0)
        schema, nbytes = (
            {"tokens": FieldType("dense", dtype, (tokens.length,))},
            count * dtype.itemsize,
        )
        info = ShardInfo(rows, size, nbytes, schema, even_blocks(rows, nbytes), True)
        if count and not rows:
            unread = (
                f"its {count:,} tokens are too few for a row, and are not read; join short files"
            )
            info = replace(info, unread=unread)
        return replace(self, info=info)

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
