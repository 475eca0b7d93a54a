"""The lengths that the rows of an `Audio` field will have, for a recipe that goes by it."""

import numpy as np

from shardloader.collate.decoders.audio import Audio
from shardloader.collate.decoders.batch import file_at
from shardloader.columns import Column, Ints
from shardloader.columns.fetched import map_requests
from shardloader.errors import DataError


def sound_lengths(audio: Audio, files: Column, paths: Column | None, rows: Ints) -> Ints:
    """The samples of those `rows`, from their files' headers. A file that will be refused counts
    as one sample, so that its error comes at its place in the stream, where it can be skipped."""

    def length(row: int) -> int:
        try:
            return audio._length(files[row] or file_at(None if paths is None else paths[row]))
        except DataError:
            return 1

    remote = any(getattr(segment, "remote", False) for segment in files.segments)
    found = map_requests(length, rows.tolist()) if remote else map(length, rows.tolist())
    return np.fromiter(found, np.int64, len(rows))
