"""Functions that turn a list of rows into a batch of NumPy arrays."""

from shardloader.batchify.arrays import Pad, Stack
from shardloader.batchify.structures import Dict, List, NamedTuple, Tuple

__all__ = ["Dict", "List", "NamedTuple", "Pad", "Stack", "Tuple"]
