"""The lengths that the rows of an `Audio` field will have, for a recipe that goes by it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from shardloader.collate.decoders.audio import Audio
from shardloader.collate.decoders.batch import file_at
from shardloader.collate.decoders.sound_files import HEAD_BYTES, read_header, stated_header
from shardloader.columns import Ints
from shardloader.columns.fetched import FetchedColumn, map_requests
from shardloader.errors import DataError
from shardloader.memory import guard
from shardloader.plan.choices import Choice
from shardloader.sources.column_functions import Rows, StoredFields
from shardloader.sources.problems import skippable

# The length of a row that will be refused. Its error comes at its place in the stream.
_REFUSED = 1


@dataclass(frozen=True)
class SoundLengths:
    """With `skip`, a row that cannot even be read is left for later too."""

    audio: Audio
    skip: bool

    def of(self, fields: StoredFields, choice: Choice | None) -> Iterator[tuple[Rows, Ints]]:
        """The samples of each row that counts, from its file's header."""
        for rows in fields.ranges(choice):
            try:
                yield rows, guard.guarded(self._lengths, fields, rows)
            except DataError as error:
                if not skippable(error, self.skip):
                    raise
                yield rows, np.full(rows.chosen, _REFUSED)

    def _lengths(self, fields: StoredFields, rows: Rows) -> Ints:
        files, name = fields.column(str(self.audio.stored_name), rows), self.audio._path_name
        paths = fields.column(name, rows) if name and fields.corpus(name) else None

        def length(row: int) -> int:
            try:
                head = files.head(row, HEAD_BYTES) if isinstance(files, FetchedColumn) else b""
                data = b"" if (header := stated_header(head)) else files[row]
            except DataError as error:
                if not skippable(error, self.skip):
                    raise
                return _REFUSED
            with suppress(DataError):
                if not header:
                    data = data or file_at(None if paths is None else paths[row])
                    header = stated_header(data[:HEAD_BYTES]) or read_header(data)
                return self.audio._samples(header)[0]
            return _REFUSED

        picks = list(range(rows.count)) if rows.mask is None else np.flatnonzero(rows.mask).tolist()
        remote = any(getattr(segment, "remote", False) for segment in files.segments)
        found = map_requests(length, picks) if remote else map(length, picks)
        return np.fromiter(found, np.int64, len(picks))
