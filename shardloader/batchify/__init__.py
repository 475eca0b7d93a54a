"""Functions that turn a list of rows into a batch of NumPy arrays."""

from shardloader.batchify.arrays import Pad, Stack
from shardloader.batchify.structures import Dict, List, NamedTuple, Tuple
from shardloader.pickles import publish

__all__ = ["Dict", "List", "NamedTuple", "Pad", "Stack", "Tuple"]
publish(__name__, map(globals().get, __all__))
