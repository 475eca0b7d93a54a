"""What each name stands for in version 1 of `pickles`, which release 0.2.0 wrote.

A name that is not here still means what `pickles.HOMES` says.
"""

from typing import Any

from shardloader import pickles
from shardloader.legacy import loaders, pipes, stand_ins
from shardloader.legacy.stand_ins import Attributes, Entries, Fields, Marker, attributes_of

#: Names that have another today.
_RENAMED = {
    "IterPipe": "shardloader.pipes.IterPipe",
    "MapPipe": "shardloader.pipes.MapPipe",
    "Cursor": "shardloader.pipes.Cursor",
    # The columns of a dataset hold these too, and those must be real ones.
    "FieldType": "shardloader.columns.column.FieldType",
    "TextColumn": "shardloader.columns.column.TextColumn",
}
#: Names that new pickles do without, or give other arguments.
_STAND_INS: dict[str, Any] = {
    "error": pipes.waiting_error,
    "loader job": loaders.Job,
    "default dataset_fn": Marker,
    "worked-out by": Marker,
    "damaged manifest": Marker,
    "Fetcher": stand_ins.Fetcher,
    "InMemory": stand_ins.same,
    "PackedHistograms": stand_ins.PackedHistograms,
    "FileShard": attributes_of("file"),
    "PairedShard": attributes_of("paired"),
    "TokenShard": attributes_of("tokens"),
    "DocumentShard": attributes_of("documents"),
    "FilesShard": attributes_of("files"),
    "MemoryShard": attributes_of("memory"),
    "ItemShard": attributes_of("items"),
    **dict.fromkeys(("Corpus", "Draws", "ReadOptions", "ShardInfo"), Attributes),
    **dict.fromkeys(("FileColumn", "TokenFormat"), Attributes),
    **dict.fromkeys(("Portion", "Problem", "Place", "Target", "Payload"), Fields),
    **dict.fromkeys(("Dataset", "Description", "Piece", "Plan"), Fields),
    **dict.fromkeys(("Fingerprint", "Job", "JobState"), Entries),
}


def find(name: str) -> Any:
    return _STAND_INS.get(name) or pickles.find(_RENAMED.get(name, name))
