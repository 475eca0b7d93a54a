"""Checks that a job of several processes divides each stream once, and all in the same order."""

import os

from shardloader.errors import ConfigError
from shardloader.memory.host import processes, refuse_copies
from shardloader.pipes.pipe import STAGES, Pipe, upstream


def check_divided(root: Pipe) -> None:
    if (total := processes()) < 2:
        return
    # Each stage comes with the nearest `shard` that reads it.
    stack: list[tuple[Pipe, Pipe | None]] = [(root, None)]
    seen = set()
    while stack:
        pipe, shard = stack.pop()
        if (id(pipe), id(shard)) in seen or pipe.kind != "iter":
            continue
        seen.add((id(pipe), id(shard)))
        if shard:
            _check_input(pipe, shard, total)
        elif pipe._cache.get("undivided"):
            refuse_copies(
                f"pipes.iterable at {pipe.built_at}",
                "to divide it, add .shard(world_size, rank); if each process is to read all of "
                "it, pass ranks=None to pipes.iterable",
            )
        shard = pipe if type(pipe) is STAGES["iter.Sharder"] else shard
        stack += [(source, shard) for source in pipe.inputs()]


def _check_input(pipe: Pipe, shard: Pipe, total: int) -> None:
    index, count = shard._division()
    # With processes enough, one division may be among hosts and the other within each.
    if count * count > total and pipe._division() == (index, count):
        raise ConfigError(
            f"{pipe!r} gives only part {index} of {count}, and the shard() at {shard.built_at} "
            "would divide that again, so that no process read the rest; remove the shard()"
        )
    own_seed = pipe._cache.get("seeded in") == os.getpid()
    divided = (stage._division()[1] > 1 for stage in upstream([pipe]))
    if count > 1 and own_seed and pipe._shuffles and not any(divided):
        raise ConfigError(
            f"seed=None at {pipe.built_at} gives each of {total} processes another order, so "
            "shard() would repeat some elements and lose others; pass the same seed in all"
        )
