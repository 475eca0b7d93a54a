"""Functions that turn a list of rows into a batch of NumPy arrays."""

import sys

from shardloader.batchify.arrays import Pad, Stack
from shardloader.batchify.structures import Dict, List, NamedTuple, Tuple
from shardloader.pickles import publish

__all__ = ["Dict", "List", "NamedTuple", "Pad", "Stack", "Tuple"]
publish(sys.modules[__name__])
