"""Finds the group of each stored row, for `Rows(group=)`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import ConfigError
from shardloader.plan.choices import Choice, Draws
from shardloader.plan.groups import GroupNumbers, short_stretches
from shardloader.sources.column_functions import ColumnFunction, Measure, RowRange, StoredFields
from shardloader.sources.corpus import Corpus

_SOURCE = "_source"


def groups_of(group: str | ColumnFunction, corpus: Corpus) -> Measure:
    """Gives each row the number of its group. A value has one number in all sources of a mix."""
    if corpus.mix and corpus.mix.unit == "tokens":
        raise ConfigError(
            'a Mix with unit="tokens" cannot be batched by `group`; give it weights of rows'
        )
    numbers = GroupNumbers()

    def measure(
        fields: StoredFields, choice: Choice | None
    ) -> Iterator[tuple[RowRange, NDArray[Any]]]:
        if group == _SOURCE and corpus.mix:
            (number,) = numbers.of(np.array([fields], object))
            return ((rows, np.full(rows.chosen, number)) for rows in fields.ranges(choice))
        found = fields.evaluate(group, choice, "`group`")
        return ((rows, numbers.of(values)) for rows, values in found)

    return measure


def stretches_to_keep(corpus: Corpus, size: int) -> Ints:
    """The `short_stretches` among the rows of a pass over each source, one after another."""
    sources = range(len(corpus.sources))
    firsts = offsets_of([corpus.pass_rows(source) for source in sources])
    return np.concatenate([firsts[n] + _stretches(corpus, n, size) for n in sources])


def mostly_in_stretches(corpus: Corpus, source: int, size: int) -> bool:
    return 2 * int(np.diff(_stretches(corpus, source, size)).sum()) > corpus.pass_rows(source)


def _stretches(corpus: Corpus, source: int, size: int) -> Ints:
    """The rows of `Weighted` are drawn one by one, and so have none."""
    shards, choice, firsts = corpus.sources[source], corpus.choice(source), offsets_of(corpus.rows)
    groups = corpus.sizes[firsts[shards.start] : firsts[shards.stop], 0]
    if not len(groups) or isinstance(choice, Draws):
        return np.empty((0, 2), np.int64)
    return short_stretches(groups[choice.most(0, len(groups))] if choice else groups, size)
