"""The call of `sl.load` that `inspect` suggests. Names and paths enter it only through `repr`."""

from collections.abc import Mapping, Sequence

from shardloader.columns.column import FieldType
from shardloader.formats.documents import TokenFormat
from shardloader.formats.tar.index import stands_in
from shardloader.prep.media_types import medium

_FILLS = {"text": '""', "binary": 'b""', "object": "{}"}
_DECODERS = {"image": "sl.Image({!r})", "audio": "sl.Audio({!r}, rate=16_000)"}
_LINE_LENGTH = 100


def load_call(source: str, batches: str, **keywords: str | None) -> str:
    """The text of the call, from arguments that are already Python code."""
    given = (f"{name}={code}" for name, code in keywords.items() if code)
    arguments = [source, batches, "shuffle=True", *given]
    call = f"sl.load({', '.join(arguments)})"
    if len(call) > _LINE_LENGTH:
        call = "sl.load(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"
    return call + "  # replace each VALUE with what a null is to become" * ("=VALUE)" in call)


def paths_code(sources: Sequence[str]) -> str:
    return repr(sources[0] if len(sources) == 1 else list(sources))


def tokens_code(sources: Sequence[str], form: TokenFormat, length: int) -> str:
    """The code of a source of token files. Without an end token, rows have `length` tokens."""
    arguments = [paths_code(sources), str(length) if form.eos is None else f"eos={form.eos}"]
    if form.dtype is not None:
        arguments.append(f"dtype={str(form.dtype)!r}")
    if form.header_bytes:
        arguments.append(f"header_bytes={form.header_bytes}")
    return f"sl.{'Tokens' if form.eos is None else 'Documents'}({', '.join(arguments)})"


def batches_code(schema: Mapping[str, FieldType], batch_size: int, line: int) -> str:
    """The code of a recipe. A lone field of tokens is concatenated into rows of `line` tokens."""
    if list(schema) == ["tokens"] and schema["tokens"].kind == "ragged":
        return f"sl.Concat({line}, 8)"
    ragged = [name for name, field in schema.items() if field.kind == "ragged"]
    if not ragged:
        return str(batch_size)
    return f"sl.Buckets({batch_size}{f', by={ragged[0]!r}' if len(ragged) > 1 else ''})"


def fields_code(schema: Mapping[str, FieldType], filled: Sequence[str], named: bool) -> str | None:
    """The code of `fields=`, with a fill for each field in `filled`.

    None if the default of all fields will do, unless `named` asks for their names.
    """
    # A ragged field brings its own lengths under that name.
    taken = {f"{name}_length" for name, field in schema.items() if field.kind == "ragged"}
    if not (filled or taken & schema.keys()):
        return repr(list(schema)) if named else None
    entries = []
    for name, field in schema.items():
        key = name
        while key in taken or (key != name and key in schema):
            key = f"stored_{key}"
        stored = "" if key == name else f"{name!r}, "
        value = f"sl.Field({stored}fill={_fill(field)})" if name in filled else repr(name)
        entries.append(f"{key!r}: {value}")
    return "{" + ", ".join(entries) + "}"


def decoding_hint(fields: Mapping[str, str], tars: bool = False) -> str | None:
    """The code that decodes media. `fields` maps each binary field to one of its file names."""
    entries = []
    for kind, call in _DECODERS.items():
        if names := [name for name, file in fields.items() if medium(file) == kind]:
            others = [name for name in names[1:] if tars and stands_in(name, names[0])]
            entries.append(f"{kind!r}: " + call.format(";".join([names[0], *others])))
    arrays = (name for name, file in fields.items() if file == ".npy")
    entries += [f"'array': sl.Array({name!r})" for name in arrays]
    return "fields={" + ", ".join(entries) + ", ...}" if entries else None


def _fill(field: FieldType) -> str:
    if field.dtype is None:
        return _FILLS[field.kind]
    return '"NaT"' if field.dtype.kind in "Mm" else "VALUE"  # any number could pass for data
