"""The lengths that the rows of an `Audio` field will have, for a recipe that goes by it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardloader.collate.decoders.audio import Audio
from shardloader.collate.decoders.base import Decoder
from shardloader.collate.decoders.batch import file_at
from shardloader.collate.decoders.sound_files import HEAD_BYTES, read_header, stated_header
from shardloader.collate.spec import Field
from shardloader.columns.column import Ints
from shardloader.columns.fetched import FetchedColumn, map_requests, origin
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.memory import guard
from shardloader.plan.choices import Choice
from shardloader.plan.recipes.sampler import choose_by
from shardloader.sources.column_functions import Measure, RowRange, StoredFields, values_of
from shardloader.sources.listing import LoaderSources
from shardloader.sources.problems import skippable

# The length of a row that will be refused. Its error comes at its place in the stream.
_REFUSED = 1


def measure_sounds(
    names: Sequence[str] | None,
    ragged: list[str],
    fields: Mapping[str, Field],
    decoders: Mapping[str, Decoder],
    sources: LoaderSources,
) -> tuple[str, ...]:
    """If a recipe that goes by `names` counts an `Audio` field, give the corpus the lengths of all
    fields that count, and return their names. Otherwise return none."""
    sounds = {name: each for name, each in decoders.items() if isinstance(each, Audio)}
    output = {str(each.stored_name).removesuffix(".bytes"): n for n, each in sounds.items()}
    output |= {name: str(field.stored_name) for name, field in fields.items()}
    output |= {name: name for name in sounds}
    wanted = names and [output.get(name, name) for name in names]
    if not sounds.keys() & (wanted or sounds):
        return ()
    by = choose_by(wanted, [*sounds, *ragged])
    if sources.datasets:
        raise ConfigError(
            "the headers of a dataset's sounds cannot be read without fetching every item; give "
            "their durations as in sl.Items(dataset, frames=frames), and go by those"
        )
    measures: dict[str, Measure] = {name: values_of(f"{name}_length") for name in by}
    measures |= {n: SoundLengths(sounds[n], sources.corpus.skip) for n in by if n in sounds}
    sources.measure(measures)
    return by


@dataclass(frozen=True)
class SoundLengths:
    """With `skip`, a row that cannot even be read is left for later too."""

    audio: Audio
    skip: bool

    def __call__(
        self, fields: StoredFields, choice: Choice | None
    ) -> Iterator[tuple[RowRange, Ints]]:
        """The samples of each row that counts, from its file's header."""
        for rows in fields.ranges(choice):
            try:
                yield rows, guard.guarded(self._lengths, fields, rows)
            except DataError as error:
                if not skippable(error, self.skip):
                    raise
                fields.unmeasured.append(error)
                yield rows, np.full(rows.chosen, _REFUSED)

    def _lengths(self, fields: StoredFields, rows: RowRange) -> Ints:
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
            try:
                if not header:
                    data = data or file_at(None if paths is None else paths[row])
                    header = stated_header(data[:HEAD_BYTES]) or read_header(data)
                # An MP3 is not mended here. That could only shorten it by two of its frames, and
                # would change the batches that stored checkpoints refer to.
                return self.audio._samples(header)[0]
            except RefusedError as error:
                where = origin(files, row) or self.audio.stored_name
                raise RefusedError(
                    f"{fields.locate(replace(rows, mask=None), row)} ({where}): {error}"
                ) from None
            except DataError:
                return _REFUSED

        picks = list(range(rows.count)) if rows.mask is None else np.flatnonzero(rows.mask).tolist()
        remote = any(getattr(segment, "remote", False) for segment in files.segments)
        found = map_requests(length, picks) if remote else map(length, picks)
        return np.fromiter(found, np.int64, len(picks))
