"""Flat token files as a source of documents."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np

from shardloader.arguments import whole_number
from shardloader.columns.column import Column, FieldType, cast_column
from shardloader.errors import ConfigError, DataError
from shardloader.formats.documents import (
    TokenFormat,
    block_starts,
    describe_flat,
    has_eos,
    read_documents,
)
from shardloader.formats.info import ReadOptions, ShardInfo
from shardloader.formats.storage.content import errors_with_path
from shardloader.formats.storage.listing import list_shards
from shardloader.formats.tokens import TOKEN_SUFFIXES
from shardloader.memory.mapping import guarded
from shardloader.sources.kinds import Paths
from shardloader.sources.problems import skippable
from shardloader.sources.shard import Shard
from shardloader.sources.source import Contents, Source
from shardloader.sources.tokens import advice_of_braces, check_token_files


@dataclass(frozen=True)
class Documents(Source):
    """Flat token files as a source, with a document a row in the ragged field `tokens`.

    The files are mapped, not converted. Each is searched for `eos` when a loader starts, unless
    `shardloader index --eos` has saved the result in its folder's manifest.

    Args:
        source: A file, folder, glob or URL, or a list of these. A file is a 1-D `.npy`, has an
            llm.c header, or holds raw tokens. A folder means its `.bin` and `.npy` files.
        eos: The token that ends a document, and is its last. Tokens after a file's last `eos` are
            a document too, and no document goes on in the next file.
        dtype: The type of raw tokens, such as `"uint16"`. Other files know their own.
        header_bytes: How many bytes come before raw tokens.

    Raises:
        ConfigError: `eos` or `header_bytes` is not a whole number, or `dtype` is not a type.
            A loader raises it if no file has `eos`.

    Example:
        >>> documents = sl.Documents("fineweb/*.bin", eos=50256)
        >>> loader = sl.load(documents, sl.Concat(2048, 8), shuffle=True)
    """

    source: Paths
    eos: int
    _: KW_ONLY
    dtype: Any = None
    header_bytes: int = 0

    def __post_init__(self) -> None:
        check_token_files(self)
        object.__setattr__(self, "eos", whole_number(self.eos, "eos", 0))

    def _contents(self, options: ReadOptions) -> Contents:
        form = TokenFormat(self.eos, self.dtype, self.header_bytes)
        shards = []
        for file in list_shards(self.source, TOKEN_SUFFIXES):
            shard = DocumentShard(file.path, file.name, None, form, as_is=file.as_is)
            entry = file.as_tokens
            shards.append(shard.knowing(entry) if entry and form.agrees_with(entry) else shard)
        if not any(shard.as_is or shard.may_have_eos() for shard in shards):
            raise ConfigError(
                f"{shards[0].path}: eos={self.eos} is in no file of the source; check it and the "
                f"dtype. If each file is one document, {advice_of_braces(self.source)}"
            )
        return Contents(list(shards))


@dataclass(frozen=True)
class DocumentShard(Shard):
    form: TokenFormat
    starts: tuple[int, ...] = ()  # of its blocks, in tokens
    cast_to: np.dtype[Any] | None = None

    def knowing(self, info: ShardInfo) -> Self:
        return replace(self, info=info, starts=tuple(block_starts(info).tolist()))

    def described(self, options: ReadOptions, lengths: bool = False) -> Self:
        return self if self.info else self.knowing(describe_flat(self.path, self.form))

    def may_have_eos(self) -> bool:
        try:
            return bool(self.info and self.info.rows > 1) or guarded(has_eos, self.path, self.form)
        except DataError as error:
            if not skippable(error, True):
                raise
            return True  # The damage is reported when the file is described.

    def read_as(self, schema: Mapping[str, FieldType]) -> Self:
        return replace(self, cast_to=schema["tokens"].dtype)

    def read(self, start: int, stop: int, options: ReadOptions) -> dict[str, Column]:
        assert self.info
        column = read_documents(self.path, start, stop, self.form, self.info, self.starts)
        if self.cast_to is not None:
            with errors_with_path(self.path):
                column = cast_column(column, self.cast_to, "tokens")
        return {"tokens": column}

    def identity(self) -> list[object]:
        return [["documents", self.form.eos]]
