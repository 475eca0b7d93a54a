"""The ways into Arrow and Parquet for other packages. pyarrow is imported only when one is used."""

import os
from collections.abc import Mapping
from typing import Any

from shardloader.columns import Column
from shardloader.formats.info import ShardInfo
from shardloader.formats.write.npz import check_columns, describe_written


def columns_from_arrow(table: Any, fill: Mapping[str, Any] | None = None) -> dict[str, Column]:
    """A table's or record batch's fields, each in one piece. `fill` replaces nulls, by field."""
    from shardloader.formats.arrow.columns import table_columns

    return table_columns(table, fill or {})


def write_parquet(path: str | os.PathLike[str], columns: Mapping[str, Column]) -> ShardInfo:
    """Write a zstd Parquet shard atomically. With one pyarrow, the bytes are always the same."""
    from shardloader.formats.write.parquet import write_table

    check_columns(columns)
    write_table(path, columns)
    return describe_written(path)
