"""Tells each decoder what it needs to know of the other fields and of its loader."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any

from shardloader.arguments import copy_with
from shardloader.collate.decoders.array import Array
from shardloader.collate.decoders.base import Decoder
from shardloader.collate.decoders.image import Image
from shardloader.collate.decoders.padded import SHAPE
from shardloader.collate.spec import BatchSpec
from shardloader.errors import ConfigError
from shardloader.formats.info import ReadOptions
from shardloader.formats.storage.file_systems import locate
from shardloader.plan.recipes.base import LOSS_MASK, Recipe
from shardloader.plan.recipes.lines import Lines
from shardloader.sources.in_memory import MemoryShard
from shardloader.sources.listing import reusable
from shardloader.sources.source import Contents, Source

_GEOMETRY = ("size", "crop", "flip", "resize")
_TABLES = (".parquet", ".arrow", ".feather", ".npz")


def linked(
    decoders: Mapping[str, Decoder],
    names: Collection[str],
    reading: ReadOptions,
    recipe: Recipe,
    causal: bool,
) -> dict[str, Decoder]:
    """The decoders, each before those that are `like` it. `names` are all fields of a batch."""
    found = {}
    for name in sorted(decoders, key=lambda name: bool(_like(decoders[name]))):
        decoder = copy_with(_following(name, decoders), _max_bytes=reading.max_bytes)
        if decoder.root is not None:
            decoder = copy_with(decoder, root=_found_root(name, str(decoder.root)))
        if isinstance(decoder, Array):
            by = [recipe.by] if isinstance(recipe.by, str) else recipe.by or [name]
            counts = not callable(by) and (name in by or _tokens_of(name, decoders, by))
            packed = causal or bool(isinstance(recipe, Lines) and counts)
            if packed and decoder.axis:
                raise ConfigError(f"field {name!r} is laid out as tokens, which needs axis=0")
            decoder = copy_with(decoder, _allow_pickle=reading.allow_pickle, _ragged=packed)
        if isinstance(decoder, Image) and decoder.labels is None:
            decoder = copy_with(decoder, _beside=_other_picture(decoder, decoders))
        if isinstance(decoder, Image) and decoder.labels:
            _check_mask(name, decoders)
        if decoder._padding and name + SHAPE in names:
            raise ConfigError(
                f"a batch would have {name + SHAPE!r} twice, as a field and for the shapes of "
                f"field {name!r}; rename one in `fields`"
            )
        found[name] = decoder
    return found


def with_array_followers(spec: BatchSpec, decoders: Mapping[str, Decoder]) -> BatchSpec:
    """The spec, in which arrays that have a value for each token are laid out like the tokens."""
    if spec.causal:  # It finds them itself.
        return spec
    by = [name for name in spec.by if name not in (spec.follows or {})]
    found = {name: _tokens_of(name, decoders, by) for name in decoders if name not in by}
    follows = {name: tokens for name, tokens in found.items() if tokens}
    return spec.following({**(spec.follows or {}), **follows}) if follows else spec


def _tokens_of(name: str, decoders: Mapping[str, Decoder], by: Sequence[str]) -> str | None:
    """The field among `by` that this one follows, if it is an Array."""
    if not isinstance(own := decoders[name], Array):
        return None
    if isinstance(leader := decoders.get(own.like or ""), Array):
        if leader.size is not None and leader.axis != own.axis:
            return None
        return own.like if own.like in by else _tokens_of(str(own.like), decoders, by)
    return by[0] if name == LOSS_MASK and len(by) == 1 and not own.like else None


def with_paths_as_rows(source: Any, decoders: Mapping[str, Decoder]) -> Any:
    """A dict that has only lists of text would otherwise name shards, which are to be paired."""
    for decoder in decoders.values() if type(source) is dict else ():
        paths = source.get(decoder.stored_name) if decoder.root is not None else None
        if not isinstance(paths, Collection) or isinstance(paths, str):
            continue
        if not str(next(iter(paths), "")).endswith(_TABLES):
            return _Columns(source)
    return source


class _Columns(Source):
    def __init__(self, columns: dict[str, Any]) -> None:
        self._columns = columns

    def _contents(self, options: ReadOptions) -> Contents:
        return Contents([MemoryShard.of(reusable(self._columns))])


def _like(decoder: Decoder) -> str | None:
    return decoder.like if isinstance(decoder, Array | Image) else None


def _following(name: str, decoders: Mapping[str, Decoder]) -> Decoder:
    """The decoder, with the field that draws its crops, if that is another."""
    decoder, chain = decoders[name], [name]
    while like := _like(decoders[chain[-1]]):
        if not isinstance(decoders.get(like), Array | Image):
            raise ConfigError(
                f"field {chain[-1]!r} is like={like!r}, which must be the name of an sl.Image or "
                "an sl.Array in `fields`"
            )
        if like in chain:
            raise ConfigError(
                f"field {like!r} is, by way of like=, like itself; give one field a size instead"
            )
        chain.append(like)
    leader = decoders[chain[-1]]
    if leader is decoder:
        return decoder
    for field in (field for field in fields(decoder) if field.name in _GEOMETRY):
        if getattr(decoder, field.name) not in (field.default, getattr(leader, field.name, None)):
            raise ConfigError(
                f"field {name!r} takes its size, crop and flip from {chain[-1]!r}; leave its own "
                f"{field.name} out"
            )
    size = leader.size if isinstance(leader, Image) else None
    if isinstance(decoder, Image):
        if decoder.on_device and size is None:
            raise ConfigError(
                f"field {name!r} is decoded with on_device=True, so it can only be like an "
                "sl.Image that has a size"
            )
        decoder = copy_with(decoder, size=size)
    is_whole = isinstance(leader, Array) and leader.size is None
    return decoder if is_whole else copy_with(decoder, _leader=chain[-1])


def _other_picture(image: Image, decoders: Mapping[str, Decoder]) -> str | None:
    """A field of other files that are decoded as colors too. One of the two may be a mask."""
    for name, other in decoders.items():
        same = (other.stored_name, other.root) == (image.stored_name, image.root)
        if isinstance(other, Image) and not (other.labels or same):
            return name
    return None


def _check_mask(name: str, decoders: Mapping[str, Decoder]) -> None:
    """A mask that is linked to no picture would get other draws than its picture."""
    images = {key: own for key, own in decoders.items() if isinstance(own, Image)}
    pictures = {key: own for key, own in images.items() if not own.labels}
    if images[name].like or any(own.like == name for own in pictures.values()):
        return
    for key, picture in pictures.items():
        if any(own.crop == "random" or own.flip for own in (picture, images[name])):
            raise ConfigError(
                f"the mask {name!r} would get another crop or flip than {key!r}; give it "
                f"like={key!r} in place of its own size, crop and flip"
            )


def _found_root(name: str, root: str) -> str:
    """A local root is made absolute, so that it does not depend on a worker's folder."""
    system, path = locate(root)
    if path.startswith("/") and system.kind(path) != "folder":
        raise ConfigError(f"field {name!r} has root={root!r}, which is not a folder")
    return path
