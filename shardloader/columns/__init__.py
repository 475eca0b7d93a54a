"""Dense, ragged, text and object columns, datasets of them, and the gather kernel."""

from shardloader.columns.build import as_column, chain
from shardloader.columns.casting import cast, cast_column, pad_value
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
from shardloader.columns.gather import Gather, TextGather, longest, numbering, round_up
from shardloader.columns.stripes import LARGE_BYTES, Empty, Stripe

__all__ = [
    "LARGE_BYTES",
    "ArrayDataset",
    "Column",
    "Dataset",
    "DenseColumn",
    "Empty",
    "FieldType",
    "Gather",
    "Ints",
    "ObjectColumn",
    "RaggedColumn",
    "SimpleDataset",
    "Stripe",
    "TextColumn",
    "TextGather",
    "as_column",
    "cast",
    "cast_column",
    "chain",
    "longest",
    "numbering",
    "offsets_of",
    "pad_value",
    "round_up",
]
