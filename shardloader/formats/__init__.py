"""Shard files: listing, describing, reading and writing them."""

from shardloader.formats.info import ReadOptions, ShardFile, ShardInfo
from shardloader.formats.manifest import checksum, read_manifest, write_manifest
from shardloader.formats.numpy_dataset import NumpyDataset
from shardloader.formats.shards import describe, local_copy, read
from shardloader.formats.storage.cache import cache_folder
from shardloader.formats.storage.listing import INCOMPLETE, SUFFIXES, list_shards
from shardloader.formats.storage.places import MANIFEST
from shardloader.formats.storage.remote import is_url
from shardloader.formats.tables import columns_from_arrow, write_parquet
from shardloader.formats.tokens import TOKEN_SUFFIXES, describe_tokens, read_tokens
from shardloader.formats.write.npz import write_npz
from shardloader.formats.write.writer import ShardWriter

__all__ = [
    "INCOMPLETE",
    "MANIFEST",
    "SUFFIXES",
    "TOKEN_SUFFIXES",
    "NumpyDataset",
    "ReadOptions",
    "ShardFile",
    "ShardInfo",
    "ShardWriter",
    "cache_folder",
    "checksum",
    "columns_from_arrow",
    "describe",
    "describe_tokens",
    "is_url",
    "list_shards",
    "local_copy",
    "read",
    "read_manifest",
    "read_tokens",
    "write_manifest",
    "write_npz",
    "write_parquet",
]
