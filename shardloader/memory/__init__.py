"""Mappings, the shared arena and its leases, and what this host allows a rank to use."""

from shardloader.memory.arena import Arena, Region, shared_file
from shardloader.memory.host import available_cores, default_budget, local_ranks
from shardloader.memory.leases import Lease, Lessor
from shardloader.memory.mapping import (
    FileStamp,
    Mapping,
    file_origin,
    map_file,
    read_ahead,
    recording_files,
)
from shardloader.memory.watch import FileWatch

__all__ = [
    "Arena",
    "FileStamp",
    "FileWatch",
    "Lease",
    "Lessor",
    "Mapping",
    "Region",
    "available_cores",
    "default_budget",
    "file_origin",
    "local_ranks",
    "map_file",
    "read_ahead",
    "recording_files",
    "shared_file",
]
