"""The built-in stages. Users reach them through the methods of a pipe."""

from shardloader.pipes.stages import indexed
from shardloader.pipes.stages.batching import Batcher, Bucketer
from shardloader.pipes.stages.converter import Converter
from shardloader.pipes.stages.declared import Declared
from shardloader.pipes.stages.flattening import FlatMapper, Unbatcher
from shardloader.pipes.stages.forking import Demux, Fork
from shardloader.pipes.stages.mapper import Mapper
from shardloader.pipes.stages.prefetcher import Prefetcher
from shardloader.pipes.stages.sampling import read_in_order
from shardloader.pipes.stages.selecting import Filter, Repeater, Sharder, Taker
from shardloader.pipes.stages.shuffler import Shuffler

__all__ = [
    "Batcher",
    "Bucketer",
    "Converter",
    "Declared",
    "Demux",
    "Filter",
    "FlatMapper",
    "Fork",
    "Mapper",
    "Prefetcher",
    "Repeater",
    "Sharder",
    "Shuffler",
    "Taker",
    "Unbatcher",
    "indexed",
    "read_in_order",
]
