"""Composable stages that can all be pickled and checkpointed, at any moment."""

# First: stages subclass the two kinds of pipe, whose methods in turn build stages.
from shardloader.pipes import stages  # noqa: F401
from shardloader.pipes.blame import BufferFullError
from shardloader.pipes.cursor import Cursor
from shardloader.pipes.graph import Graph, traverse
from shardloader.pipes.kinds import IterPipe, MapPipe
from shardloader.pipes.spec import ArraySpec
from shardloader.pipes.stages.chunked import chunks
from shardloader.pipes.stages.combining import concat, mux
from shardloader.pipes.stages.combining import zip_pipes as zip
from shardloader.pipes.stages.indexed import sequence
from shardloader.pipes.stages.source import iterable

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
