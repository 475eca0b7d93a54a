"""Batches for causal language models, in the form that transformers takes."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.padding import (
    ATTENTION_MASK,
    Flags,
    check_alike,
    has_layout,
    layout_of,
    mask_of,
    padding_setting,
    unpadded,
)
from shardloader.columns.column import Column, DenseColumn, FieldType, RaggedColumn, offsets_of
from shardloader.columns.dtypes import as_flags
from shardloader.columns.gather import FieldSpec
from shardloader.columns.layout import IGNORED, Arrangement, Kind
from shardloader.errors import ConfigError, RefusedError
from shardloader.plan.recipes.base import LOSS_MASK

Batch = dict[str, Any]
LABELS = "labels"
#: The names under which prep, TRL and transformers mark the tokens that count in a loss.
LOSS_MASKS = LOSS_MASK, "completion_mask", "assistant_masks"
MASKS = *LOSS_MASKS, ATTENTION_MASK, "special_tokens_mask"
#: The usual names of fields that have a value for each token.
PER_TOKEN = *MASKS, LABELS, "token_type_ids", "position_ids"
#: The fields by which rows that are already packed tell their documents apart.
PACKING = "position_ids", "seq_lengths"
_OFFSETS = "cu_seq_lens_q"
_TOKENS = "input_ids", "position_ids", LABELS
#: The keys that CausalLM makes, which no other field of its batch can have.
OWN_KEYS = *_TOKENS, ATTENTION_MASK, "use_cache", _OFFSETS
_KEPT = ("_index", "_source")
# So many labels that equal the next token, and not their own, are no accident.
_SHIFTED_LABELS = 3


class LossFields(NamedTuple):
    """The fields from which a loss is made."""

    tokens: str
    labels: str | None
    attention_mask: str | None
    loss_masks: tuple[str, ...]

    @property
    def followers(self) -> list[str]:
        return [name for name in (self.labels, self.attention_mask, *self.loss_masks) if name]


@dataclass(frozen=True)
class CausalLM:
    """A `batch_transform` that makes any recipe's batch ready for `model(**batch)` in transformers.

    The loss equals that of the documents one by one, and each part of a cut document counts as
    one. If a line holds several, the model must tell them apart by their positions, which
    `shardloader.huggingface.check_packing` tests. A batch has `input_ids`, `position_ids`, `labels`
    and `use_cache=False`, and `attention_mask` if each line is one document. It also has `_index`,
    `_source` and the other fields that `fields` names. The model shifts the labels itself.

    Stored `labels`, `loss_mask`, `completion_mask` and `assistant_masks` are heeded, and padding
    that a stored `attention_mask` marks is left out. In a source that lacks them, all tokens count.

    Given to `sl.load` as it is, it runs in the native call, on threads. A function of yours can
    also call it on a batch.

    Args:
        field: The field of tokens. By default the one that the recipe goes by, or with `Rows`,
            `tokens`, `input_ids` or the only ragged field.
        loss_mask: A field of 1 for the tokens that count in the loss and 0 for the others, in
            place of those with the usual names. With `False`, all tokens count, whatever the stored
            masks and labels say.
        flatten: Whether to give one line with no padding, and the `cu_seq_lens` and `max_length`
            keys. Flash attention needs this to keep the documents of a line apart.

    Raises:
        ConfigError: A name is not a string. `sl.load` raises it if a field is missing, or does not
            hold a sequence of integers for each row.

    Example:
        >>> lm = sl.CausalLM()
        >>> for batch in sl.load("corpus", sl.Concat(2048, 8), batch_transform=lm, output="torch"):
        ...     model(**batch).loss.backward()
    """

    field: str | None = None
    _: KW_ONLY
    loss_mask: str | Literal[False] | None = None
    flatten: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.field, str | None):
            raise ConfigError(
                f"CausalLM takes the name of a field, not a {type(self.field).__name__}; "
                "pass batch_transform=sl.CausalLM(), with the parentheses"
            )
        if not (isinstance(self.loss_mask, str | None) or self.loss_mask is False):
            raise ConfigError(f"loss_mask must be a field's name or False, not {self.loss_mask!r}")

    def __call__(self, batch: Mapping[str, Any]) -> Batch:
        """The model's arguments, from a batch of NumPy arrays as `sl.load` makes them."""
        fields = self._choose_in(batch)
        name, ids = fields.tokens, batch[fields.tokens]
        real, positions = layout_of(batch, name)
        check_unpacked(_packing_in(batch))
        for other in fields.followers:
            check_alike(batch, other, name)
        if not (has_layout(batch, name) or mask_of(batch, name)):
            _refuse_unknown_mask(batch, fields, real)
        if mask := fields.attention_mask:
            real, positions = unpadded(real, positions, batch[mask], mask)
        counted = positions > 0
        for mask in fields.loss_masks:
            counted[real] &= as_flags(batch[mask][real], mask)
        ids, positions = ids.astype(np.int64), positions.astype(np.int64)
        targets = batch[fields.labels].astype(np.int64) if fields.labels else ids
        if fields.labels:
            _refuse_shifted(ids[real], targets[real], positions[real], fields.labels)
        labels = np.where(counted, targets, IGNORED)
        made = {"input_ids": ids, "position_ids": positions, LABELS: labels}
        if self.flatten or ids.ndim == 1:
            made = {key: array[real] for key, array in made.items()}
            made[_OFFSETS] = np.append(np.flatnonzero(made["position_ids"] == 0), real.sum())
        elif f"{name}_segment" not in batch:
            made[ATTENTION_MASK] = real.astype(np.int64)
        return complete(made | {key: batch[key] for key in _KEPT if key in batch})

    def _heeded(self, tokens: Iterable[str]) -> list[str]:
        """The usual names that it looks for beside tokens of these names. Beside `chosen_ids`,
        those include `chosen_loss_mask`."""
        names = [ATTENTION_MASK, *([] if self.loss_mask is False else [LABELS])]
        names += LOSS_MASKS if self.loss_mask is None else ()
        prefixes = dict.fromkeys(["", *map(prefix_of, tokens)])
        return [prefix + name for prefix in prefixes for name in names]

    def _choose(
        self, types: Mapping[str, FieldType], by: Collection[str], renamed: Mapping[str, str]
    ) -> LossFields:
        """`renamed` maps stored names to those in `types`."""

        def find(name: str) -> str:
            if (found := name if name in types else renamed.get(name)) not in types:
                raise ConfigError(
                    f"CausalLM needs the field {name!r}, but there are only {_listed(list(types))}"
                )
            return str(found)

        stored = {name: old for old, name in renamed.items()}
        given = [find(self.loss_mask)] if self.loss_mask else []
        others = [name for name in types if name not in (*given, LOSS_MASK)]
        others = [n for n in others if not (is_usual(n) or is_usual(stored.get(n, n)))] or others
        tokens = find(self.field) if self.field else _tokens_among(others, types, by, renamed)
        usual = self._heeded([tokens, stored.get(tokens, tokens)])
        found = {n: find(n) for n in usual if n in types or renamed.get(n) in types}
        found = {n: name for n, name in found.items() if name not in (tokens, *given)}
        masks = [*given, *dict.fromkeys(found[n] for n in found if is_usual(n, LOSS_MASKS))]
        for name, kinds in ((tokens, "iu"), *((mask, "biuf") for mask in masks)):
            if not _is_sequence(types[name], kinds):
                raise ConfigError(
                    f"CausalLM needs a sequence of integers for each row, but field {name!r} is "
                    f"{types[name]}"
                    + "; tokenize it with `shardloader prep`"
                    * (types[name].kind == "text")
                )

        def last(wanted: str) -> str | None:  # a row's class may be called `labels` too
            names = [found[n] for n in found if n.endswith(wanted) and found[n] not in masks]
            return next((n for n in reversed(names) if _is_sequence(types[n], "biuf")), None)

        return LossFields(tokens, last(LABELS), last(ATTENTION_MASK), tuple(masks))

    def _choose_in(self, batch: Mapping[str, Any]) -> LossFields:
        """A batch shows by their companions which fields are ragged, and which are packed."""
        types = {}
        for name, array in batch.items():
            if not isinstance(array, np.ndarray) or name in _KEPT:
                continue
            masked = mask_of(batch, name) and (name == "input_ids" or padding_setting(name, "mask"))
            if masked or has_layout(batch, name):
                types[name] = FieldType("ragged", array.dtype)
            else:
                types[name] = FieldType("dense", array.dtype, array.shape[1:])
        return self._choose(types, [name for name in types if f"{name}_segment" in batch], {})

    def _takes(
        self, fields: LossFields, takes: Mapping[str, FieldSpec], along: Sequence[str]
    ) -> list[FieldSpec]:
        """What the kernel is asked for, in place of the plain `takes` of the tokens and of the
        fields that stay in the batch `along` with them."""
        tokens = takes[fields.tokens]
        arrangement = Arrangement.FLAT if self.flatten else tokens.arrangement
        companions = {"position_ids": Kind.POSITIONS}
        if arrangement == Arrangement.FLAT:
            companions[_OFFSETS] = Kind.OFFSETS
        elif arrangement != Arrangement.PACKED:
            companions[ATTENTION_MASK] = Kind.MASK
        tokens = replace(
            tokens, key="input_ids", arrangement=arrangement, like=None, as_ragged=True, cut=True
        )

        def beside(name: str, key: Any) -> FieldSpec:
            own = takes[name]
            data = {"name": name, "column": own.column, "dtype": own.dtype, "pad": own.pad}
            return replace(tokens, key=key, like=tokens.key, companions={}, **data)

        padding = None
        if fields.attention_mask:
            padding = beside(fields.attention_mask, (ATTENTION_MASK,))
            padding = replace(padding, room=-1, fixed=False)
            stored = tokens.column.type
            width = max(stored.shape[0], 1) if stored.kind == "dense" else tokens.round_to
            tokens = replace(tokens, trim=padding.key, round_to=width)
        made = replace(
            tokens,
            dtype=np.int64 if tokens.dtype is None else tokens.dtype,
            companions=companions | {LABELS: Kind.LABELS},
            wide=True,
            padding_mask=padding,
            labels=beside(fields.labels, (LABELS,)) if fields.labels else None,
            loss_masks=tuple(beside(mask, (LOSS_MASK, mask)) for mask in fields.loss_masks),
        )
        return [made, *(beside(name, name) for name in along)]


def is_usual(name: str, usual: Sequence[str] = PER_TOKEN) -> bool:
    """Whether it is one of these names, perhaps with a prefix, as in `chosen_loss_mask`."""
    return f"_{name}".endswith(tuple(f"_{each}" for each in usual))


def prefix_of(tokens: str) -> str:
    """`chosen_` for `chosen_ids` and for `chosen_input_ids`."""
    found = re.fullmatch(r"(.*?_)??(input_)?ids", tokens)
    return found[1] or "" if found else ""


def _is_sequence(field: FieldType, kinds: str) -> bool:
    dimensions = len(field.shape) + (field.kind == "ragged")
    return field.dtype is not None and field.dtype.kind in kinds and dimensions == 1


def _tokens_among(
    names: list[str],
    types: Mapping[str, FieldType],
    by: Collection[str],
    renamed: Mapping[str, str],
) -> str:
    ragged = [name for name in names if types[name].kind == "ragged"]
    choices = (
        [name for name in ragged if name in by]
        or [name for name in names if name in ("tokens", renamed.get("tokens"))][:1]
        or [name for name in names if name == "input_ids"]
        or [name for name in ragged if _is_sequence(types[name], "iu")]
        or ragged
        or [name for name in names if types[name].shape]  # rows that are all of one length
        or names
    )
    if len(choices) != 1:
        raise ConfigError(
            f"CausalLM cannot tell which of the fields {_listed(choices or list(types))} has "
            "the tokens; name it, as in sl.CausalLM(field)"
        )
    return choices[0]


def mask_left_out(name: str) -> ConfigError:
    effect, other = "prompts", ", or pass sl.CausalLM(loss_mask=False)"
    if is_usual(name, [ATTENTION_MASK]):
        effect, other = "padding", ""
    return ConfigError(
        f"`fields` keeps the source's {name!r} from the transform, so {effect} would count in "
        f"the loss; add {name!r} to `fields`{other}"
    )


def labels_unmasked(mask: str) -> ConfigError:
    return ConfigError(
        f"`fields` makes {LABELS!r} of all tokens and leaves out the source's {mask!r}, so prompts "
        "would count in the loss; pass batch_transform=sl.CausalLM(), which makes labels that heed "
        f"it, or sl.CausalLM(loss_mask=False) to learn all tokens; or add {mask!r} to `fields`, "
        "and apply it yourself"
    )


def check_labels(tokens: Column, labels: Column, name: str) -> None:
    """Refuse stored labels that a causal model cannot take."""
    (ids, lengths), (targets, own) = _items_of(tokens), _items_of(labels)
    for row in np.flatnonzero(lengths != own)[:1]:
        raise RefusedError(
            f"a row has {lengths[row]:,} tokens and {own[row]:,} values in field {name!r}, but "
            "CausalLM needs a label for each token; to learn all tokens whatever that field says, "
            "pass sl.CausalLM(loss_mask=False)"
        )
    positions = np.arange(len(ids)) - np.repeat(offsets_of(lengths)[:-1], lengths)
    _refuse_shifted(ids, targets, positions, name)


def check_unpacked(columns: Mapping[str, Column]) -> None:
    """Refuse rows that hold several documents, of which CausalLM would make one."""
    for name in (n for n in PACKING if n in columns and _is_sequence(columns[n].type, "iu")):
        values, lengths = _items_of(columns[name])
        if (lengths > 1).any() if name == "seq_lengths" else _starts_again(values, lengths):
            raise ConfigError(
                f"field {name!r} shows that rows are already packed, but CausalLM takes a row for "
                "one document; store one in each row, or give the rows to the model without "
                f"CausalLM; or, to let a row's documents attend to each other, leave {name!r} out "
                "of `fields`"
            )


def _starts_again(positions: NDArray[Any], lengths: NDArray[Any]) -> bool:
    """Whether a row counts up from one place twice. The positions of padding do not count up."""
    row = np.repeat(np.arange(len(lengths)), lengths)
    rises = np.append(False, (np.diff(positions) == 1) & (np.diff(row) == 0))
    starts = np.flatnonzero(rises[1:] & ~rises[:-1])
    return bool((np.diff(row[starts]) == 0)[positions[starts[1:]] <= positions[starts[:-1]]].any())


def _packing_in(batch: Mapping[str, Any]) -> dict[str, Column]:
    """Those of a batch's arrays that `check_unpacked` looks at, as columns of their rows."""
    columns: dict[str, Column] = {}
    for name in (name for name in PACKING if isinstance(batch.get(name), np.ndarray)):
        array = batch[name]
        if f"{name}_segment" in batch or f"{name}_offsets" in batch:
            starts = np.flatnonzero(layout_of(batch, name)[1] == 0)
            columns[name] = RaggedColumn(array.ravel(), np.append(starts, array.size))
        elif array.ndim > 1 and (name == "position_ids" or f"{name}_length" in batch):
            columns[name] = DenseColumn(np.vstack(array))
    return columns


def _items_of(column: Column) -> tuple[NDArray[Any], NDArray[Any]]:
    """The values of all rows, end to end, and each row's length."""
    values = np.concatenate([part.buffers()[0] for part in column.segments], axis=None)
    dense = column.type.kind == "dense"
    return values, np.full(len(column), column.type.shape[0]) if dense else column.lengths()


def _refuse_shifted(
    ids: NDArray[Any], labels: NDArray[Any], positions: NDArray[Any], name: str
) -> None:
    telling = (positions[1:] > 0) & (labels[:-1] != IGNORED) & (ids[1:] != ids[:-1])
    ahead = np.count_nonzero((labels[:-1] == ids[1:])[telling])
    if ahead >= _SHIFTED_LABELS and 2 * ahead > np.count_nonzero(telling):
        raise RefusedError(
            f"field {name!r} holds each token's successor, and the model would shift it once more; "
            "store each label at the place of its own token, or learn all tokens with "
            "sl.CausalLM(loss_mask=False)"
        )


def complete(batch: Batch, along: Sequence[str] = ()) -> Batch:
    """Adds the keys that are not arrays. It calls nothing that would give up the GIL."""
    if _OFFSETS in batch:
        bounds = list(dict.fromkeys(batch[_OFFSETS].tolist()))  # without empty documents
        longest = max((stop - start for start, stop in pairwise(bounds)), default=0)
        for key in (*_TOKENS, *along):
            batch[key] = batch[key][None]
        for side in "qk":
            batch[f"cu_seq_lens_{side}"] = np.array(bounds, np.int32)
            batch[f"max_length_{side}"] = longest
    # With a cache, transformers does not look for documents in the positions.
    batch["use_cache"] = False
    return batch


def _refuse_unknown_mask(batch: Mapping[str, Any], fields: LossFields, real: Flags) -> None:
    """Refuse an array like those that `Field(mask=...)` makes, whose zeros cover only one token."""
    name, ids = fields.tokens, batch[fields.tokens]
    for key in batch.keys() - {name, *fields.followers}:
        mask = batch[key]
        alike = isinstance(mask, np.ndarray) and (mask.shape, mask.dtype) == (ids.shape, np.int32)
        flags = alike and not is_usual(key) and mask.max(initial=0) == 1
        if flags and len(np.unique(ids[real & (mask == 0)])) == 1:
            raise ConfigError(
                f"{key!r} seems to mark the padding of field {name!r}; call it "
                f"{ATTENTION_MASK!r}, or else leave it out of the batch that CausalLM is given"
            )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
