"""The built-in stages. Importing one enters it in `STAGES`, where a pipe's methods find it."""

from shardloader.pipes.stages import (  # noqa: F401
    batcher,
    converter,
    declared,
    flat_mapper,
    fork,
    mapper,
    prefetcher,
    selections,
    shuffler,
)
from shardloader.pipes.stages.sources import indexed, sampled  # noqa: F401
