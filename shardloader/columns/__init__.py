"""Dense, ragged, text and object columns, datasets of them, and the gather kernel."""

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
    LARGE_BYTES,
    Compact,
    Gather,
    Memory,
    PackedBatches,
    Take,
    round_up,
)
from shardloader.columns.kernel import UNPOOLED, Pool
from shardloader.columns.layout import Arrangement, Kind, Selection

__all__ = [
    "LARGE_BYTES",
    "UNPOOLED",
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
    "Memory",
    "ObjectColumn",
    "PackedBatches",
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
