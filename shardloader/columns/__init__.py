"""Dense, ragged, text and object columns, datasets of them, and the gather kernel."""

from shardloader.columns.allocator import LARGE_BYTES, UNPOOLED, Allocator, Pool
from shardloader.columns.build import as_column, chain
from shardloader.columns.casting import cast, cast_column, pad_value
from shardloader.columns.classes import Classes
from shardloader.columns.column import (
    Column,
    DenseColumn,
    FieldType,
    Ints,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    offsets_of,
)
from shardloader.columns.datasets import ArrayDataset, Dataset, SimpleDataset
from shardloader.columns.gather import (
    Compact,
    Gather,
    Take,
    round_up,
)
from shardloader.columns.layout import Arrangement, Kind, Selection

__all__ = [
    "LARGE_BYTES",
    "UNPOOLED",
    "Allocator",
    "Arrangement",
    "ArrayDataset",
    "Classes",
    "Column",
    "Compact",
    "Dataset",
    "DenseColumn",
    "FieldType",
    "Gather",
    "Ints",
    "Kind",
    "ObjectColumn",
    "Pool",
    "RaggedColumn",
    "Selection",
    "SimpleDataset",
    "Take",
    "TextColumn",
    "as_column",
    "cast",
    "cast_column",
    "chain",
    "offsets_of",
    "pad_value",
    "round_up",
]
