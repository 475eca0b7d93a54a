"""What `bind` learns from the first rows about the masks, labels and other fields of tokens."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from shardloader.collate.causal import (
    LABELS,
    LOSS_MASKS,
    MASKS,
    PACKING,
    CausalLM,
    check_labels,
    check_unpacked,
    is_usual,
    labels_unmasked,
    mask_left_out,
)
from shardloader.collate.followers import as_long, with_followers
from shardloader.collate.padding import ATTENTION_MASK
from shardloader.collate.spec import BatchSpec, Field, implied_fields, masks_beside_labels
from shardloader.columns.column import Column, FieldType, Ints
from shardloader.errors import DataError
from shardloader.formats.info import ReadOptions
from shardloader.memory.mapping import guarded
from shardloader.sources.corpus import Corpus
from shardloader.sources.problems import skippable
from shardloader.sources.shard import Shard

_LEAST_PROBED = 16
_ROWS_PROBED = 1024


class FirstRows:
    """The sequences in the first rows of each source, by stored name. They are read at need."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    def lengths(self, name: str) -> Ints:
        """It is -1 for a row that lacks the field, or that has a bad value."""
        parts = [np.empty(0, np.int64)]
        for columns, bad in self._read:
            if (column := columns.get(name)) is None:
                parts.append(np.full(len(bad), -1))
            else:
                own = column.lengths() if column.type.kind == "ragged" else column.type.shape[0]
                parts.append(np.where(bad, -1, own))
        return np.concatenate(parts)

    def columns(self, *names: str) -> Iterator[list[Column]]:
        """These fields, of each probed shard that has them all and no bad row."""
        for columns, bad in self._read:
            if columns.keys() >= {*names} and not bad.any():
                yield [columns[name] for name in names]

    @cached_property
    def _read(self) -> list[tuple[dict[str, Column], Ints]]:
        corpus, found = self._corpus, []
        for source in corpus.sources:
            # A shard that has other fields than those before it is probed too.
            seen = Counter[frozenset[str]]()
            for shard in corpus.shards[source.start : source.stop]:
                schema = corpus.schema_of(shard)
                if shard.info and shard.info.rows and seen[frozenset(schema)] < _LEAST_PROBED:
                    if (rows := self._of(shard, schema)) is None:
                        continue
                    found.append(rows)
                    seen[frozenset(schema)] += len(rows[1])
                    alike = not corpus.schema.keys() & corpus.options.optional
                    if alike and seen.total() >= _LEAST_PROBED:
                        break
        return found

    def _of(
        self, shard: Shard, schema: Mapping[str, FieldType]
    ) -> tuple[dict[str, Column], Ints] | None:
        assert shard.info
        names = tuple(name for name, field in schema.items() if _has_items(field))
        options = replace(self._corpus.options, fields=names, bad_rows=[])
        rows = min(max(shard.info.blocks[0], _LEAST_PROBED), shard.info.rows, _ROWS_PROBED)
        try:
            columns = guarded(shard.read, 0, rows, options)
        except DataError as error:
            if not skippable(error, self._corpus.skip):
                raise
            return None
        bad = np.zeros(rows, np.int64)
        for numbers, _ in options.bad_rows or ():
            bad[numbers] = 1
        return columns, bad


def _has_items(field: FieldType) -> bool:
    return field.kind == "ragged" or (field.kind == "dense" and len(field.shape) == 1)


def open_with_masks(
    open_corpus: Callable[[ReadOptions], Corpus],
    options: ReadOptions,
    fields: Mapping[str, Field],
    causal: CausalLM | None,
    mixed: bool,
    transforms: bool,
) -> tuple[dict[str, Field], FirstRows | None]:
    """Open the corpus, in which some shards may lack the masks and labels. Returns those that are
    read although `fields` leaves them out, and the first rows if any such field matters."""
    implied, asked = implied_fields(fields, causal), options.fields
    names: list[str] = [*LOSS_MASKS] if mixed else []
    if causal:
        names = [*implied, *causal._heeded(asked or [causal.field or ""])]
        names += [causal.loss_mask] if causal.loss_mask else []
    wanted = asked and (*asked, *implied)
    optional = tuple(name for name in dict.fromkeys(names) if not wanted or name in wanted)
    corpus = open_corpus(both := replace(options, fields=wanted, optional=optional))
    if not causal and (unread := masks_beside_labels(fields)):
        tokens = corpus.schema.get(str(fields[LABELS].stored_name))
        if tokens and _has_items(tokens):
            found = open_corpus(replace(both, fields=(*(asked or ()), *unread), optional=unread))
            for name in filter(found.schema.__contains__, unread):
                raise labels_unmasked(name)
            corpus = open_corpus(both)
    if not (causal or {*corpus.options.optional} & {*(asked or corpus.schema)}):
        return {}, None
    masks = _usable(implied, corpus, rows := FirstRows(corpus), transforms)
    if not asked or corpus.schema.keys() == {*asked, *masks}:
        return masks, rows
    # A field only has a usual name, or one that is asked for is in no shard.
    kept = [
        n
        for n in corpus.options.optional
        if n in corpus.schema and (n in masks or n not in implied)
    ]
    return masks, FirstRows(open_corpus(replace(options, fields=(*asked, *masks), optional=kept)))


def _usable(
    implied: Collection[str], corpus: Corpus, rows: FirstRows, transforms: bool
) -> dict[str, Field]:
    """Those of the `implied` masks and labels that the source has, and that belong to tokens."""
    fields = {}
    for name in (name for name in implied if name in corpus.schema):
        if is_usual(name, [LABELS, ATTENTION_MASK]) and not _has_items(corpus.schema[name]):
            continue
        if is_usual(name, [ATTENTION_MASK]):
            others = [n for n in corpus.schema if n not in implied]
            if not any(as_long(rows.lengths(name), rows.lengths(other)) for other in others):
                continue
            parts = [part for (column,) in rows.columns(name) for part in column.segments]
            if transforms and all(part.buffers()[0].all() for part in parts):
                continue  # the rows are not padded
        if transforms:
            raise mask_left_out(name)
        fields[name] = Field(name)
    return fields


def leading(
    ragged: list[str], fields: Mapping[str, Field], rows: FirstRows, causal: bool
) -> list[str]:
    """Those of the stored fields that do not, by their names, go with another."""
    # Tokens may be read twice, as inputs and as labels, and then they count as inputs.
    in_order = sorted(fields, key=is_usual, reverse=True)
    renamed = {fields[name].stored_name: name for name in in_order}
    called = {name: name if is_usual(name) else renamed.get(name, name) for name in ragged}
    others = [name for name in ragged if not is_usual(called[name])]

    def follows(name: str) -> bool:
        probed = (as_long(rows.lengths(name), rows.lengths(other)) for other in others)
        return causal or is_usual(called[name], MASKS) or any(probed)

    return [name for name in ragged if name in others or not follows(name)] or ragged


def bound(
    spec: BatchSpec, types: Mapping[str, FieldType], corpus: Corpus, rows: FirstRows
) -> BatchSpec:
    """The spec, with the fields that follow the tokens and those that a shard may lack."""

    def stored(name: str) -> str:
        return str(spec.field(name).stored_name)

    spec = with_followers(spec, types, lambda name: rows.lengths(stored(name)))
    loss = spec.loss_fields(types)
    if loss and loss.labels and stored(loss.labels) != stored(loss.tokens):
        for tokens, labels in rows.columns(stored(loss.tokens), stored(loss.labels)):
            check_labels(tokens, labels, loss.labels)
    for name in (name for name in PACKING if spec.causal and name in types):
        for (column,) in rows.columns(stored(name)):
            check_unpacked({name: column})
    if not (optional := [name for name in types if stored(name) in corpus.options.optional]):
        return spec
    sequences = [n for n, own in types.items() if _has_items(own) and not is_usual(stored(n))]
    candidates = [loss.tokens] if loss else [n for n in sequences if n in spec.by] or sequences
    tokens_of = {}
    for name in optional:
        likely = [spec.follows[name]] if spec.follows and name in spec.follows else candidates
        if _has_items(types[name]) and len({*map(stored, likely)}) == 1:
            tokens_of[stored(name)] = stored(likely[0])
        else:
            _refuse_lacking(corpus, stored(name))
    return replace(spec, optional=tokens_of)


def _refuse_lacking(corpus: Corpus, name: str) -> None:
    for shard in corpus.shards:
        if name not in corpus.schema_of(shard):
            raise DataError(
                f"{shard.path}: it lacks {name!r}, which other shards have; that can be made up "
                "only for one field of tokens, so choose the fields with fields=[...]"
            )
