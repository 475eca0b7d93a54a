"""The lengths that the rows of an `Audio` or `Array` field will have, for a recipe by length."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardloader.collate.decoders.base import Decoder
from shardloader.collate.decoders.row_files import FieldFiles
from shardloader.collate.spec import Field
from shardloader.columns.column import Ints
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.memory.mapping import guarded
from shardloader.plan.choices import Choice
from shardloader.plan.recipes.base import choose_by
from shardloader.sources.column_functions import Measure, RowRange, StoredFields, values_of
from shardloader.sources.listing import LoaderSources
from shardloader.sources.problems import skippable

# The length of a row that will be refused. Its error comes at its place in the stream.
_REFUSED = 1
_ROWS_AT_ONCE = 256


def measure_files(
    names: Sequence[str] | None,
    ragged: list[str],
    fields: Mapping[str, Field],
    decoders: Mapping[str, Decoder],
    sources: LoaderSources,
) -> tuple[str, ...]:
    """If a recipe that goes by `names` counts a decoded field, give the corpus the lengths of all
    fields that count, and return their names. Otherwise return none."""
    files = {name: each for name, each in decoders.items() if each._has_lengths}
    output = {str(each.stored_name).removesuffix(".bytes"): n for n, each in files.items()}
    output |= {name: str(field.stored_name) for name, field in fields.items()}
    output |= {name: name for name in files}
    wanted = names and [output.get(name, name) for name in names]
    for name in decoders.keys() & (names or ()):
        if leader := decoders[name]._leader:
            raise ConfigError(f"field {name!r} gets its size from {leader!r}; go by that one")
    if not files.keys() & (wanted or files):
        return ()
    by = choose_by(wanted, [*files, *ragged])
    if sources.datasets:
        raise ConfigError(
            "the headers of a dataset's files cannot be read without fetching every item; give "
            "their lengths as in sl.Items(dataset, frames=frames), and go by those"
        )
    measures: dict[str, Measure] = {name: values_of(f"{name}_length") for name in by}
    measures |= {n: FileLengths(files[n], sources.corpus.skip) for n in by if n in files}
    sources.measure(measures)
    return by


@dataclass(frozen=True)
class FileLengths:
    """With `skip`, rows of a shard that cannot be read are left for later too."""

    decoder: Decoder
    skip: bool

    def __call__(
        self, fields: StoredFields, choice: Choice | None
    ) -> Iterator[tuple[RowRange, Ints]]:
        """The length of each row that counts, from its file's header."""
        for rows in fields.ranges(choice):
            try:
                yield rows, guarded(self._lengths, fields, rows)
            except DataError as error:
                if not skippable(error, self.skip):
                    raise
                fields.unmeasured.append(error)
                yield rows, np.full(rows.chosen, _REFUSED)

    def _lengths(self, fields: StoredFields, rows: RowRange) -> Ints:
        decoder, lengths = self.decoder, list[int]()
        names = decoder._fills([name for name in decoder._candidates if fields.corpus(name)])
        files = FieldFiles(decoder, {name: fields.column(name, rows) for name in names})
        picks = np.arange(rows.count) if rows.mask is None else np.flatnonzero(rows.mask)
        for start in range(0, len(picks), _ROWS_AT_ONCE):
            decoder._measure(some := files.rows(picks[start : start + _ROWS_AT_ONCE]))
            for row in some:
                if row.error and not skippable(row.error, True):
                    where = fields.locate(replace(rows, mask=None), row.number)
                    name = row.file.name or decoder.stored_name
                    raise RefusedError(f"{where} ({name}): {row.error}") from None
                lengths.append(_REFUSED if row.error else row.value)
        return np.array(lengths, np.int64)
