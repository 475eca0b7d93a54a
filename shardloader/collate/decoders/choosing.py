"""Finds the decoders among the `fields` of `load`, and the stored fields that they read."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from shardloader.collate.decoders.base import Decoder
from shardloader.collate.fields import Field
from shardloader.columns import FieldType
from shardloader.errors import ConfigError

T = TypeVar("T")
Decoders = Mapping[str, Decoder]


def decoders_in(fields: Any) -> Decoders:
    """By output name, with their stored names filled in."""
    decoders = {}
    for name, field in fields.items() if isinstance(fields, Mapping) else ():
        if isinstance(field, type) and issubclass(field, Decoder):
            raise ConfigError(f"fields[{name!r}] is a class; write sl.{field.__name__}()")
        if isinstance(field, Decoder):
            field._check_installed()
            decoders[name] = replace(field, stored_name=field.stored_name or name)
    return decoders


def undecoded(fields: Any, decoders: Decoders) -> Any:
    """`fields` with the stored bytes in the place of each decoder."""
    stored = {name: Field(decoder.stored_name) for name, decoder in decoders.items()}
    return {**fields, **stored} if stored else fields


def resolved(
    decoders: Decoders, describe: Callable[[Decoders, dict[str, Any]], T]
) -> tuple[T, Decoders]:
    """What `describe` gives, and the decoders, where one that named a Hugging Face column now names
    its member `bytes`. Only the error about a missing field tells which fields are stored.

    `describe` also gets the stored fields that they read, each with what replaces its nulls. A null
    is read as empty, so that it costs only its own row."""
    absent: set[str] = set()
    while True:
        paths = [path for each in decoders.values() if (path := each._path_name)]
        fills: dict[str, Any] = {str(each.stored_name): b"" for each in decoders.values()}
        fills |= {path: "" for path in paths if path not in absent}
        try:
            return describe(decoders, fills), decoders
        except ConfigError as error:
            lacking = next((n for n in fills if f"there is no field {n!r};" in str(error)), None)
            if lacking in paths:
                absent.add(lacking)
            elif lacking and repr(member := f"{lacking}.bytes") in str(error):
                decoders = {
                    name: replace(each, stored_name=member) if each.stored_name == lacking else each
                    for name, each in decoders.items()
                }
            else:
                raise


def decoded_types(decoders: Decoders, schema: Mapping[str, FieldType]) -> dict[str, FieldType]:
    for name, decoder in decoders.items():
        if (stored := schema[str(decoder.stored_name)]).kind != "binary":
            hint = "; for files on disk, load sl.Files(...)" if stored.kind == "text" else ""
            raise ConfigError(
                f"field {name!r} is an sl.{type(decoder).__name__}, which decodes the bytes of "
                f"files, but {decoder.stored_name!r} is {stored}{hint}"
            )
    return {name: decoder._type for name, decoder in decoders.items()}
