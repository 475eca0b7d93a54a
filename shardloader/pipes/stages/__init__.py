"""The built-in stages. Importing one enters it in `STAGES`, where a pipe's methods find it."""

from shardloader.pipes.stages import (  # noqa: F401
    batching,
    converter,
    declared,
    flattening,
    forking,
    mapper,
    prefetcher,
    selecting,
    shuffler,
)
from shardloader.pipes.stages.sources import indexed, sampling  # noqa: F401
