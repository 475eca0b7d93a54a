"""What a batch of `load` holds: each `Field`, and the `BatchSpec` that is made of them."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias

import numpy as np

from shardloader.arguments import copy_with
from shardloader.collate.causal import (
    LABELS,
    LOSS_MASKS,
    OWN_KEYS,
    CausalLM,
    LossFields,
    complete,
    is_usual,
)
from shardloader.collate.decoders.base import Decoder
from shardloader.columns.classes import Classes
from shardloader.columns.column import Column, DenseColumn, FieldType, Ints, offsets_of
from shardloader.columns.dtypes import cast, kind_of, pad_value
from shardloader.columns.gather import FieldSpec, Gather
from shardloader.columns.layout import CASTABLE, Arrangement, Kind, Selection
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.plan.recipes.base import Batches, Recipe, one_of
from shardloader.plan.recipes.lines import Lines
from shardloader.sources.kinds import checked_dtype

INDEX, SOURCE, VALID = "_index", "_source", "_valid"
_NO_CLASS = "\0null"


@dataclass(frozen=True)
class Field:
    """An array of each batch, as a value in the `fields` of `sl.load`.

    Args:
        stored_name: The stored field to read; by default the one of the same name. A list of
            scalar fields gives them side by side, as `(rows, columns)`.
        dtype: The type to cast to, before padding. Floats may round; any other loss is an error.
            By default the stored type, or for a list the type that NumPy would promote them to.
        pad: The value of padding. By default the pad id that `prepare` recorded, or else 0.
        mask: Names an array of 1 for items and 0 for padding, which takes the place of the length.
        fill: The value that replaces nulls. With `classes`, the code of nulls and of other text.
        flat: Whether a ragged field comes unpadded, with `<field>_offsets` of `rows + 1` values.
        pad_side: `"left"` puts a ragged field's padding in front, for generation.
        classes: Names, in whose list text is looked up. The field holds its place there, as int64.
            `False` joins stored numbers although their sources give them other meanings.
        like: The field of tokens for each of which this one has a value. It is then cut, rounded
            and packed with them. By default that is found from the first rows; `False` denies it.

    Raises:
        ConfigError: A name is not a string, `dtype` is not a type of numbers, a class is listed
            twice, or a flat field is given a `mask` or a `pad_side`.

    Example:
        >>> fields = {"x": sl.Field(["age", "income"], dtype="float32"), "y": "label"}
        >>> fields = {"ids": sl.Field(flat=True), "lang": sl.Field(classes=["de", "fr"])}
    """

    stored_name: str | Sequence[str] | None = None
    _: KW_ONLY
    dtype: Any = None
    pad: Any = None
    mask: str | None = None
    fill: Any = None
    flat: bool = False
    pad_side: Literal["right", "left"] = "right"
    classes: Sequence[str] | Literal[False] | None = None
    like: str | Literal[False] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mask, str | None):
            raise ConfigError(f"a Field's mask must be a string, not {self.mask!r}")
        if not (isinstance(self.like, str | None) or self.like is False):
            raise ConfigError(f"a Field's like must be a field's name or False, not {self.like!r}")
        if not isinstance(given := self.stored_name, str | None):
            if not (names := _strings(given)):
                raise ConfigError(
                    f"a Field's stored_name must be a string, or a list of them, not {given!r:.80}"
                )
            object.__setattr__(self, "stored_name", names)
        dtype = None if self.dtype is None else checked_dtype(self.dtype)
        if dtype is not None and dtype.kind in "OSU":
            raise ConfigError(f"a Field is cast to numbers, not to {dtype}; use a transform")
        object.__setattr__(self, "dtype", None if dtype is None else dtype.newbyteorder("="))
        one_of(self.pad_side, "pad_side", ("right", "left"))
        if self.flat and (self.mask or self.pad_side == "left"):
            raise ConfigError("a flat Field has no padding, so it takes no mask and no pad_side")
        if self.classes is not None and self.classes is not False:
            self._check_classes()

    def _check_classes(self) -> None:
        # A mapping may mean other codes than its order would give.
        if isinstance(self.classes, Mapping) or not (names := _strings(self.classes)):
            raise ConfigError(
                f"a Field's classes must be a list of strings, in the order of their codes, not "
                f"{self.classes!r:.80}"
            )
        object.__setattr__(self, "classes", names)
        if len(set(names)) < len(names):
            twice = Counter(names).most_common(1)[0][0]
            raise ConfigError(f"the class {twice!r} is listed twice; a class has one code")
        if isinstance(self.stored_name, tuple):
            raise ConfigError("a Field with classes reads one stored field, not a list of them")
        if not isinstance(self.fill, int | np.integer | None):
            raise ConfigError(f"with classes, fill is a code such as -1, not {self.fill!r}")
        if self.dtype is not None and self.dtype not in CASTABLE:
            raise ConfigError(
                f"the codes of classes cannot be {self.dtype}; choose an integer type"
            )
        for code in (len(names) - 1, self.fill or 0):
            try:
                cast(np.array([code]), np.int64 if self.dtype is None else self.dtype, "")
            except DataError:
                raise ConfigError(f"the dtype cannot hold the code {code}; widen it") from None

    @cached_property
    def _lookup(self) -> Classes | None:
        return Classes.of(self.classes, self.fill) if self.classes else None

    @property
    def _pad(self) -> Any:
        return 0 if self.pad is None else self.pad

    @property
    def _needs_ragged(self) -> bool:
        return bool(self.mask or self.like) or self.flat or self.pad_side == "left"

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold the arguments alone."""
        return {name: value for name, value in vars(self).items() if name != "_lookup"}


def _strings(given: Any) -> tuple[str, ...]:
    """The strings of a list, or none for another value. A set has no order that ranks agree on."""
    listed = isinstance(given, Iterable) and not isinstance(given, str | Set)
    names = tuple(given) if listed else ()
    return tuple(map(str, names)) if all(isinstance(name, str) for name in names) else ()


_PLAIN = Field()
Fields: TypeAlias = Sequence[str] | Mapping[str, str | Field | Decoder] | None


def checked_fields(fields: Any) -> tuple[dict[str, Field], dict[str, Decoder]]:
    """The `fields` of `load` and the decoders among them, by output name, with their stored names
    filled in. The Field of a decoder reads its stored bytes."""
    if fields is None:
        return {}, {}
    listed = [fields] if isinstance(fields, str) else fields
    names = list(listed) if isinstance(listed, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"fields must be a list or a dict of one name or more, not {fields!r}")
    chosen, decoders = {}, {}
    for name in names:
        field = fields[name] if isinstance(fields, Mapping) else name
        if isinstance(field, type) and issubclass(field, Decoder):
            raise ConfigError(f"fields[{name!r}] is a class; write sl.{field.__name__}()")
        if isinstance(field, Decoder):
            field._check_installed()
            decoders[name] = copy_with(field, stored_name=field.stored_name or name)
            field = decoders[name].stored_name
        field = Field(field) if isinstance(field, str) else field
        if not isinstance(field, Field):
            raise ConfigError(f"fields[{name!r}] must be a name or an sl.Field, not {field!r}")
        # A subclass may have another constructor, which `replace` would call.
        field = Field(**{key: getattr(field, key) for key in Field.__dataclass_fields__})
        chosen[name] = replace(field, stored_name=name) if field.stored_name is None else field
    return chosen, decoders


def stored_names(field: Field) -> tuple[str, ...]:
    return (
        (field.stored_name,)
        if isinstance(field.stored_name, str)
        else (*(field.stored_name or ()),)
    )


def column_key(name: str, field: Field) -> str:
    """The key of the field's column in a part. Columns that are stacked get a key of their own."""
    return field.stored_name if isinstance(field.stored_name, str) else f"\0{name}"


def column_type(name: str, field: Field, schema: Mapping[str, FieldType]) -> FieldType:
    if isinstance(field.stored_name, str):
        return schema[field.stored_name]
    dtypes = []
    for stored in stored_names(field):
        own, dtype = schema[stored], schema[stored].dtype
        if own.kind != "dense" or own.shape or dtype is None or kind_of(dtype) not in "biufc":
            raise ConfigError(
                f"field {name!r} puts numbers side by side, one from each column, but "
                f"{stored!r} is {own}; give that a field of its own"
            )
        dtypes.append(dtype)
    dtype = np.result_type(*set(dtypes)) if field.dtype is None else field.dtype
    return FieldType("dense", dtype, (len(dtypes),))


def casts(fields: Mapping[str, Field]) -> dict[str, Any]:
    """The dtype of each stored field that is always cast, and always to the same."""
    wanted: dict[str, set[Any]] = {}
    for field in fields.values():
        for stored in stored_names(field):
            wanted.setdefault(stored, set()).add(None if field.classes else field.dtype)
    return {name: one for name, (one, *more) in wanted.items() if one is not None and not more}


def fills(fields: Mapping[str, Field]) -> dict[str, Any]:
    """What replaces nulls, by stored name. A field is read once, so it can have only one."""
    found: dict[str, Any] = {}
    plain = [field for field in fields.values() if not field.classes]
    for field, stored in ((f, name) for f in plain for name in stored_names(f)):
        if repr(found.setdefault(stored, field.fill)) != repr(field.fill):
            raise ConfigError(
                f"field {stored!r} is read with fill={found[stored]!r} and with "
                f"fill={field.fill!r}; give it the same one everywhere"
            )
    for field in fields.values():
        if field.classes:  # a null becomes text that is no class, and so gets the code `fill`
            found.setdefault(stored_names(field)[0], None if field.fill is None else _NO_CLASS)
    return {stored: fill for stored, fill in found.items() if fill is not None}


def implied_fields(fields: Mapping[str, Field], causal: CausalLM | None) -> list[str]:
    """The masks and labels that are read if the source has them, although `fields` leaves them
    out. Otherwise a `fields` that only renames the tokens would train on the prompts too."""
    if not (fields and causal):
        return []
    taken = [*fields, *(name for field in fields.values() for name in stored_names(field))]
    tokens = [name for name in taken if not is_usual(name)]
    return [name for name in causal._heeded(tokens) if name not in taken]


def masks_beside_labels(fields: Mapping[str, Field]) -> tuple[str, ...]:
    """If `fields` makes labels of the stored tokens and reads no loss mask, the names that such a
    mask would have. The labels would not heed it."""
    stored = [name for field in fields.values() for name in stored_names(field)]
    if LABELS not in fields or any(is_usual(name, LOSS_MASKS) for name in stored):
        return ()
    if not isinstance(tokens := fields[LABELS].stored_name, str) or is_usual(tokens):
        return ()
    return tuple(name for name in CausalLM()._heeded([tokens]) if is_usual(name, LOSS_MASKS))


@dataclass(frozen=True)
class BatchSpec:
    """The arrays that each batch has, and how the kernel is asked for them."""

    #: The fields by their names in a batch.
    fields: Mapping[str, Field]
    #: For each field whose length counts, its column in the recipe's table of lengths.
    by: Mapping[str, int]
    recipe: Recipe
    index: bool
    #: Fields that are not stored, and that the transform is to make.
    made: Mapping[str, Field] | None = None
    #: Whether a batch has `_source`.
    source: bool = False
    causal: CausalLM | None = None
    #: For each field that is cut and laid out like the tokens, the name of the tokens' field.
    follows: Mapping[str, str] | None = None
    #: The names that the user has given in `fields`.
    named: tuple[str, ...] = ()
    #: Whether those stay beside what CausalLM makes. Up to release 0.2.0 they did not.
    keeps_named: bool = False
    #: For each stored mask, or labels, that a shard may lack, the stored name of the tokens.
    optional: Mapping[str, str] | None = None
    #: The user's function that makes a batch of rows, in place of the kernel.
    collate_fn: Callable[[list[Any]], Any] | None = None
    #: A `TrialRows`, if the layout of the fields that a transform adds has to be decided.
    trial: Any = None

    def field(self, name: str) -> Field:
        return self.fields.get(name, _PLAIN)

    @property
    def marks_filler(self) -> bool:
        """Whether a batch has `_valid`. The filler of CausalLM has no token that counts."""
        fills = self.recipe.last == "pad" or (self.recipe._keeps_shape and not self.index)
        return fills and not (self.causal or self.collate_fn)

    def following(self, follows: Mapping[str, str]) -> "BatchSpec":
        """This spec, with those fields in the room of their tokens, and padded on their side."""
        places = {name: self.by[other] for name, other in follows.items() if other in self.by}
        left = {
            name: replace(self.field(name), pad_side="left")
            for name, other in follows.items()
            if self.field(other).pad_side == "left" and name in self.fields and not self.causal
        }
        fields = {**self.fields, **left}
        return replace(self, fields=fields, by=places | dict(self.by), follows=follows)

    def companions(self, name: str, kind: str) -> dict[str, Kind]:
        """The arrays that come with a field, such as its lengths, and the kind of each."""
        if kind != "ragged":
            return {}
        field = self.field(name)
        if field.flat:
            return {f"{name}_offsets": Kind.OFFSETS}
        mask = {field.mask: Kind.MASK} if field.mask else {}
        if self._packs(name):
            return {f"{name}_segment": Kind.SEGMENTS, f"{name}_position": Kind.POSITIONS, **mask}
        # One mask speaks for every copy of a stored field, such as a model's inputs and labels.
        copies = (f for f in self.fields.values() if f.stored_name == field.stored_name)
        masked = any(f.mask and f.pad_side == field.pad_side for f in copies)
        return mask if masked else {f"{name}_length": Kind.LENGTHS}

    def check(self, types: Mapping[str, FieldType]) -> None:
        owners = {INDEX: "index=True"} if self.index else {}
        owners |= {SOURCE: "index=True"} if self.source else {}
        owners |= {VALID: 'last="pad"'} if self.marks_filler else {}
        loss = self._choose(self.causal, types) if self.causal else None
        padded = [] if self.collate_fn else self._kept(loss, types) if loss else types
        for name, stored in types.items():
            field, companions = self.field(name), self.companions(name, stored.kind)
            for key in (name, *companions) if name in padded else ():
                if key in owners:
                    raise ConfigError(
                        f"a batch would have {key!r} twice, for {owners[key]} and for field "
                        f"{name!r}; rename one, or leave it out, with fields={{...}}"
                    )
                owners[key] = f"field {name!r}"
            self._check_field(name, field, stored)
        if loss and isinstance(self.recipe, Lines) and loss.tokens not in self.by:
            raise ConfigError(
                f"CausalLM takes its tokens from field {loss.tokens!r}, which {self.recipe!r} does "
                f"not lay out in lines; give the recipe by={loss.tokens!r}"
            )

    def _check_field(self, name: str, field: Field, stored: FieldType) -> None:
        if field.mask and stored.kind != "ragged":
            raise ConfigError(f"field {name!r} is {stored}, and only a ragged one has a mask")
        if field.flat or field.pad_side == "left":
            setting = "flat=True" if field.flat else 'pad_side="left"'
            if stored.kind != "ragged":
                raise ConfigError(f"field {name!r} is {stored}, and {setting} needs a ragged one")
            if self._packs(name):
                raise ConfigError(
                    f"field {name!r} is laid out in lines by {self.recipe!r}, so it cannot have "
                    f"{setting}; use Rows, Buckets or Budget"
                )
        dtype = stored.dtype
        if field.classes:
            if stored.kind not in ("text", "binary"):
                raise ConfigError(f"field {name!r} is {stored}, and only text has classes")
            dtype = np.dtype(np.int64)
        if dtype is not None:
            pad_value(field._pad, dtype if field.dtype is None else field.dtype, name)
        elif field.dtype is not None:
            raise ConfigError(f"field {name!r} is {stored}, and cannot be cast to {field.dtype}")

    def gather(
        self,
        columns: Mapping[str, Column],
        spans: tuple[Ints, Ints],
        paths: tuple[bytes, ...] = (),
        sources: Column | None = None,
        without: Container[str] = (),
    ) -> Gather:
        """`spans` number the rows for `_index`, and `sources` has each row's `_source`. The
        fields in `without` are left to the caller."""
        takes = {n: self._take(n, column) for n, column in columns.items() if n not in without}
        wanted, finish = list(takes.values()), None
        types = {name: column.type for name, column in columns.items()} if self.causal else {}
        if self.causal and (loss := self.loss_fields(types)):
            kept = self._kept(loss, types)
            along = [name for name in kept if self._follows(name, loss.tokens)]
            wanted = self.causal._takes(loss, takes, along)
            wanted += [takes[name] for name in kept if name not in along]
            finish = partial(complete, along=along)
        if sources is not None:
            wanted.append(FieldSpec(SOURCE, sources, SOURCE, pad=-1))
        if self.marks_filler:
            real = np.broadcast_to(True, max(map(len, columns.values()), default=0))
            wanted.append(FieldSpec(VALID, DenseColumn(real), VALID))
        index = (INDEX, *spans) if self.index else None
        segments = self.recipe.max_segments if isinstance(self.recipe, Lines) else None
        return Gather(wanted, self.recipe._full_size() or 0, index, paths, finish, segments or 0)

    def select(self, batches: Batches, repeated: bool = False) -> Selection:
        places = range(max(self.by.values(), default=-1) + 1)
        rooms = [room for n in places if (room := self.recipe._room(batches, n)) is not None]
        table = np.stack(rooms, axis=1) if rooms else None
        rows = batches.rows, batches.starts, batches.sizes, batches.lines
        return Selection(*rows, table, repeated, cuts=batches.cuts)

    def check_room(self, columns: Mapping[str, Column], batch: Batches) -> None:
        """Refuse rows that a transform has made too long for their batch. They are not damaged,
        and skipping them would lose a share of all rows."""
        for name, place in self.by.items():
            if (room := self.recipe._room(batch, place)) is None:
                continue
            used = columns[name].lengths()
            if batch.lines is not None:
                used = np.diff(offsets_of(used)[offsets_of(np.bincount(batch.lines))])
            if used.max() > room[0]:
                raise RefusedError(
                    f"the transform made field {name!r} outgrow its room in {self.recipe!r} "
                    f"({used.max():,} items where {room[0]:,} fit); batches are planned before it "
                    "runs, so store the rows at their final length, as with `shardloader prep "
                    "--eos`, or use sl.Buckets without widths"
                )

    def _packs(self, name: str) -> bool:
        return isinstance(self.recipe, Lines) and name in self.by

    def loss_fields(self, types: Mapping[str, FieldType]) -> LossFields | None:
        """Those of CausalLM, or None if a transform has yet to make them. `check` sees the final
        fields, and raises the error."""
        with suppress(ConfigError):
            return self._choose(self.causal, types) if self.causal else None
        return None

    def _kept(self, loss: LossFields, types: Mapping[str, FieldType]) -> list[str]:
        """The fields that stay in a batch beside what CausalLM makes."""
        used = {self.field(name).stored_name or name for name in (loss.tokens, *loss.followers)}
        kept, named = [], self.named if self.keeps_named else ()
        for name in (name for name in named if name in types and name not in OWN_KEYS):
            stored = self.field(name).stored_name or name
            is_mask = any(is_usual(str(own), LOSS_MASKS) for own in (name, stored))
            kept += [] if stored in used or is_mask else [name]
        return kept

    def _follows(self, name: str, tokens: str) -> bool:
        """It holds for a field that a transform has made, too."""
        field = self.field(name)
        if field.like is not None or field.flat:
            return bool(field.like)
        if tokens in self.by and name in self.by:
            return self.by[name] == self.by[tokens]
        return name in (self.follows or {}) or (name in (self.made or {}) and is_usual(name))

    def _choose(self, causal: CausalLM, types: Mapping[str, FieldType]) -> LossFields:
        renamed = {str(field.stored_name): name for name, field in reversed([*self.fields.items()])}
        # A stored field may be in a batch twice, and the first copy stands for both.
        copies = {name for name in self.fields if name not in renamed.values()}
        by = self.by.keys() - (self.follows or {}).keys() - copies
        # A transform may have added fields that are as long, such as labels.
        return causal._choose(types, by & self.fields.keys() or by, renamed)

    def _arrangement(self, name: str) -> Arrangement:
        if self._packs(name):
            return Arrangement.PACKED
        if self.field(name).flat:
            return Arrangement.FLAT
        return Arrangement.LEFT if self.field(name).pad_side == "left" else Arrangement.PADDED

    def _take(self, name: str, column: Column) -> FieldSpec:
        field, recipe, kind = self.field(name), self.recipe, column.type.kind
        shaped = name in self.by
        has_room = shaped and recipe._limit(1) is not None
        like = (self.follows or {}).get(name)
        return FieldSpec(
            key=name,
            column=column,
            name=name,
            dtype=field.dtype,
            pad=field._pad,
            arrangement=self._arrangement(name),
            round_to=recipe.round_to if shaped or callable(recipe.by) else 1,
            room=self.by[name] if has_room else -1,
            fixed=has_room and recipe._fills_room,
            companions=self.companions(name, kind),
            cut=shaped,
            like=like if shaped and like in self.by else None,
            classes=field._lookup if kind in ("text", "binary") else None,
        )
