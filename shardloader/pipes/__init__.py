"""Composable stages that can all be pickled and checkpointed, at any moment."""

from shardloader.pickles import publish
from shardloader.pipes.cursor import Cursor
from shardloader.pipes.errors import BufferFullError
from shardloader.pipes.graphs.graph import Graph, traverse
from shardloader.pipes.kinds import IterPipe, MapPipe
from shardloader.pipes.spec import ArraySpec
from shardloader.pipes.stages.concater import concat
from shardloader.pipes.stages.multiplexer import mux
from shardloader.pipes.stages.sources.chunked import chunks
from shardloader.pipes.stages.sources.indexed import sequence
from shardloader.pipes.stages.sources.iterable import iterable
from shardloader.pipes.stages.zipper import zip_pipes as zip

__all__ = [
    "ArraySpec",
    "BufferFullError",
    "Cursor",
    "Graph",
    "IterPipe",
    "MapPipe",
    "chunks",
    "concat",
    "iterable",
    "mux",
    "sequence",
    "traverse",
    "zip",
]
publish(__name__, map(globals().get, __all__))
