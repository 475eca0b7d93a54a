"""Batches for causal language models, in the form that transformers takes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.casts import as_flags
from shardloader.columns.column import FieldType
from shardloader.columns.gather import FieldSpec
from shardloader.columns.layout import IGNORED, Arrangement, Kind
from shardloader.errors import ConfigError, DataError
from shardloader.plan.recipes.sampler import LOSS_MASK

Batch = dict[str, Any]
Flags = NDArray[np.bool_]
_OFFSETS = "cu_seq_lens_q"
_KEPT = ("_index", "_source")


@dataclass(frozen=True)
class CausalLM:
    """A `batch_transform` that makes any recipe's batch ready for `model(**batch)` in transformers.

    Documents never attend to each other, and the loss equals that of the documents one by one.
    Each part of a cut document counts as one. A batch has `input_ids`, `position_ids`, `labels`
    and `use_cache=False`, and `attention_mask` if each line is one document. Other fields are left
    out, except `_index` and `_source`. The model shifts the labels itself.

    Given to `sl.load` as it is, it runs in the native call, on threads. A function of yours can
    also call it on a batch.

    Args:
        field: The field of tokens. By default the one that the recipe goes by, or with `Rows`,
            `tokens` or the only ragged field.
        loss_mask: A field of 1 for the tokens that count in the loss and 0 for the others. By
            default `loss_mask`, if the source has it. With `False`, all tokens count.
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
        name, mask = self._choose_in(batch)
        ids = batch[name]
        real, positions = _layout_of(batch, name)
        if mask and batch[mask].shape != ids.shape:
            raise ConfigError(
                f"the loss mask {mask!r} has the shape {batch[mask].shape}, and {name!r} has "
                f"{ids.shape}; give the recipe by=({name!r}, {mask!r}) to lay them out alike"
            )
        counted = positions > 0
        if mask:
            if not np.array_equal(_layout_of(batch, mask)[1], positions):
                raise DataError(f"the loss mask {mask!r} is not as long as {name!r} in every row")
            counted[real] &= as_flags(batch[mask][real], mask)
        ids, positions = ids.astype(np.int64), positions.astype(np.int64)
        labels = np.where(counted, ids, IGNORED)
        made = {"input_ids": ids, "position_ids": positions, "labels": labels}
        if self.flatten or ids.ndim == 1:
            made = {key: array[real] for key, array in made.items()}
            made[_OFFSETS] = np.append(np.flatnonzero(made["position_ids"] == 0), real.sum())
        elif f"{name}_segment" not in batch:
            made["attention_mask"] = real.astype(np.int64)
        return complete(made | {key: batch[key] for key in _KEPT if key in batch})

    def _choose(
        self, types: Mapping[str, FieldType], by: Collection[str], renamed: Mapping[str, str]
    ) -> tuple[str, str | None]:
        """The fields of the tokens and of the loss mask. `renamed` maps stored names to these."""

        def find(name: str) -> str:
            if (found := name if name in types else renamed.get(name)) not in types:
                raise ConfigError(
                    f"CausalLM needs the field {name!r}, but there are only {_listed(list(types))}"
                )
            return str(found)

        has_mask = LOSS_MASK in types or renamed.get(LOSS_MASK) in types
        wanted = LOSS_MASK if self.loss_mask is None and has_mask else self.loss_mask
        mask = find(wanted) if wanted else None
        others = [name for name in types if name not in (mask, LOSS_MASK)]
        ragged = [name for name in others if types[name].kind == "ragged"]
        choices = (
            ([find(self.field)] if self.field else [])
            or [name for name in ragged if name in by]
            or [name for name in others if name in ("tokens", renamed.get("tokens"))][:1]
            or ragged
            or [name for name in others if types[name].shape]  # rows that are all of one length
            or others
        )
        if len(choices) != 1:
            raise ConfigError(
                f"CausalLM cannot tell which of the fields {_listed(choices or list(types))} has "
                "the tokens; name it, as in sl.CausalLM(field)"
            )
        for name, kinds in ((choices[0], "iu"), *([(mask, "biuf")] if mask else [])):
            kind, dtype, shape = types[name].kind, types[name].dtype, types[name].shape
            if dtype is None or dtype.kind not in kinds or len(shape) + (kind == "ragged") != 1:
                raise ConfigError(
                    f"CausalLM needs a sequence of integers for each row, but field {name!r} is "
                    f"{types[name]}" + "; tokenize it with `shardloader prep`" * (kind == "text")
                )
        return choices[0], mask

    def _choose_in(self, batch: Mapping[str, Any]) -> tuple[str, str | None]:
        """A batch shows by their companions which fields are ragged, and which are packed."""
        types = {}
        for name, array in batch.items():
            if not isinstance(array, np.ndarray) or name in _KEPT:
                continue
            masked = name == "input_ids" and "attention_mask" in batch
            if masked or any(f"{name}_{end}" in batch for end in ("segment", "length", "offsets")):
                types[name] = FieldType("ragged", array.dtype)
            else:
                types[name] = FieldType("dense", array.dtype, array.shape[1:])
        return self._choose(types, [name for name in types if f"{name}_segment" in batch], {})

    def _take(self, tokens: FieldSpec, mask: FieldSpec | None) -> FieldSpec:
        """What the kernel is asked for, in place of the plain take of the tokens."""
        arrangement = Arrangement.FLAT if self.flatten else tokens.arrangement
        companions = {"position_ids": Kind.POSITIONS}
        if arrangement == Arrangement.FLAT:
            companions[_OFFSETS] = Kind.OFFSETS
        elif arrangement != Arrangement.PACKED:
            companions["attention_mask"] = Kind.MASK
        tokens = replace(
            tokens, key="input_ids", arrangement=arrangement, like=None, as_ragged=True
        )
        return replace(
            tokens,
            dtype=np.int64 if tokens.dtype is None else tokens.dtype,
            companions=companions | {"labels": Kind.LABELS},
            wide=True,
            loss_mask=mask
            and replace(tokens, key=LOSS_MASK, name=mask.name, column=mask.column, like=tokens.key),
        )


def mask_left_out() -> ConfigError:
    return ConfigError(
        f"`fields` keeps the source's {LOSS_MASK!r} from the transform, so prompts would count in "
        f"the loss; add {LOSS_MASK!r} to `fields`, or pass sl.CausalLM(loss_mask=False)"
    )


def complete(batch: Batch) -> Batch:
    """Adds the keys that are not arrays. It calls nothing that would give up the GIL."""
    if _OFFSETS in batch:
        bounds = list(dict.fromkeys(batch[_OFFSETS].tolist()))  # without empty documents
        longest = max((stop - start for start, stop in pairwise(bounds)), default=0)
        for key in ("input_ids", "position_ids", "labels"):
            batch[key] = batch[key][None]
        for side in "qk":
            batch[f"cu_seq_lens_{side}"] = np.array(bounds, np.int32)
            batch[f"max_length_{side}"] = longest
    # With a cache, transformers does not look for documents in the positions.
    batch["use_cache"] = False
    return batch


def _layout_of(batch: Mapping[str, Any], name: str) -> tuple[Flags, NDArray[Any]]:
    """Which places of a field hold tokens, and the position of each in its document."""
    ids = batch[name]
    if f"{name}_segment" in batch:
        return batch[f"{name}_segment"] > 0, batch[f"{name}_position"]
    if (offsets := batch.get(f"{name}_offsets")) is not None:
        starts = np.repeat(offsets[:-1], np.diff(offsets))
        return np.ones(len(ids), bool), np.arange(len(ids)) - starts
    if ids.ndim != 2:
        raise ConfigError(f"field {name!r} is not packed into lines; name it in the recipe's by")
    if "attention_mask" in batch:
        real = batch["attention_mask"] != 0
    elif f"{name}_length" in batch:
        real = np.arange(ids.shape[1]) < batch[f"{name}_length"][:, None]
        if len(np.unique(ids[~real])) > 1:
            raise ConfigError(
                f'field {name!r} is not padded on the right; give it mask="attention_mask", '
                "or pass the CausalLM itself as batch_transform"
            )
    else:
        real = np.ones(ids.shape, bool)
    return real, (real.cumsum(axis=1) - 1) * real


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
