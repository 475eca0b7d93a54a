"""Text, JSON, CSV, Parquet and arrays into shards; and inspecting, verifying and indexing them."""

from shardloader.prep.api import prepare
from shardloader.prep.result import Prepared

__all__ = ["Prepared", "prepare"]
