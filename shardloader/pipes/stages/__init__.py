"""The built-in stages, each with its cursor in a file of its name.

A variant is in the file of its stage: `Bucketer` with `Batcher`, `Unbatcher` with `FlatMapper`, and
`Demux` with `Fork`. Importing a stage enters it in `STAGES`, where a pipe's methods find it.
"""

from shardloader.pipes.stages import (  # noqa: F401
    batcher,
    converter,
    declared,
    filter,
    flat_mapper,
    fork,
    mapper,
    prefetcher,
    repeater,
    sharder,
    shuffler,
    taker,
)
from shardloader.pipes.stages.sources import indexed, sampled  # noqa: F401
