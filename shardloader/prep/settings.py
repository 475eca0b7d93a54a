"""What `prepare` was asked to do, checked once."""

import codecs
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardloader.errors import ConfigError

INPUT_FORMATS = ("text", "csv", "tsv", "json", "jsonl", "parquet", "arrow", "npy", "npz")
OUTPUT_FORMATS = ("npz", "parquet")

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def fold(name: str) -> str:
    """The form in which two spellings of a name are equal."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def as_names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """A string may join names with commas. A comma before a space is part of a name."""
    return tuple(re.split(r",(?=\S)", names) if isinstance(names, str) else names or ())


def as_outputs(tokenize: str | Iterable[str] | Mapping[str, str] | None) -> dict[str, str]:
    """`{field: output}` from a mapping, or from strings like `text` and `text:ids`."""
    if isinstance(tokenize, Mapping):
        return dict(tokenize)
    outputs = {}
    for entry in as_names(tokenize):
        name, output = entry.rsplit(":", 1) if ":" in entry else (entry, entry)
        if not name or not output or name in outputs:
            raise ConfigError(f"--tokenize takes FIELD or FIELD:OUT, once a field, not {entry!r}")
        outputs[name] = output
    return outputs


def as_types(types: Mapping[str, Any]) -> dict[str, str]:
    """Each type as "text" or as the name of a NumPy number type."""
    named = {}
    for name, kind in types.items():
        try:
            dtype = np.dtype(str if isinstance(kind, str) and kind in ("text", "string") else kind)
        except (TypeError, ValueError, SyntaxError):
            dtype = np.dtype(object)
        if dtype.kind != "U" and not (dtype.kind in "biuf" and dtype.itemsize <= 8):
            raise ConfigError(
                f"--type {name}={kind}: use text, bool, or a number type like int32 or float32"
            )
        named[name] = "text" if dtype.kind == "U" else dtype.name
    return named


@dataclass(frozen=True)
class Reading:
    """How input files are parsed. None means "work it out from the file"."""

    input_format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    skip_lines: int | None = None
    names: tuple[str, ...] = ()
    decimal: str | None = None
    keep_blank: bool = False
    allow_pickle: bool = False
    fields: tuple[str, ...] = ()
    as_text: tuple[str, ...] = ()
    filled: tuple[str, ...] = field(default=(), repr=False)  # the repr identifies a work folder

    def __post_init__(self) -> None:
        _check_choice("--input-format", self.input_format, (None, *INPUT_FORMATS))
        _check_choice("--decimal", self.decimal, (None, ".", ","))
        _check_count("--skip-lines", self.skip_lines, 0)
        if self.delimiter is not None:
            mark = _DELIMITER_NAMES.get(self.delimiter, self.delimiter)
            if len(mark.encode()) != 1 or mark in '"\r\n':
                raise ConfigError(f"--delimiter is one ASCII character or 'tab', not {mark!r}")
            object.__setattr__(self, "delimiter", mark)
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except LookupError:
                raise ConfigError(
                    f"--encoding {self.encoding!r} is unknown; try utf-8, utf-16 or cp1252"
                ) from None
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)

    def wants(self, name: str) -> bool:
        """Whether a field is to be read. `a` stands for `a.b` too, and `a.b` needs `a` read."""
        dotted = fold(name) + "."
        chosen = [fold(wanted) + "." for wanted in self.fields]
        return not chosen or any(dotted.startswith(c) or c.startswith(dotted) for c in chosen)


@dataclass(frozen=True)
class Encoding:
    """How parsed fields become stored ones."""

    tokenize: dict[str, str] = field(default_factory=dict)
    tokenizer: str | None = None
    vocab_size: int | None = None
    keep_text: bool = False
    classes: tuple[str, ...] = ()
    max_length: int | None = None
    types: dict[str, str] = field(default_factory=dict)
    fill: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_count("--max-length", self.max_length, 1)
        _check_count("--vocab-size", self.vocab_size, 3)
        for name in set(map(fold, self.classes)) & set(map(fold, self.tokenize)):
            raise ConfigError(f"field {name!r} is in both --tokenize and --classes; choose one")


@dataclass(frozen=True)
class Layout:
    """How rows are spread over folders and files."""

    format: str = "npz"
    split: dict[str, float] = field(default_factory=dict)
    shuffle: bool = False
    seed: int = 0
    shard_size: int | str = "32MB"

    def __post_init__(self) -> None:
        _check_choice("--format", self.format, OUTPUT_FORMATS)
        _check_count("--seed", self.seed, 0)
        self.shard_limit()
        for name, share in self.split.items():
            if not re.fullmatch(r"\w[\w-]*", name):
                raise ConfigError(f"--split: {name!r} names a folder; use letters, digits, _ and -")
            if not isinstance(share, int | float) or not 0 < share <= 1:
                raise ConfigError(f"--split: the share of {name!r} is {share!r}, not in (0, 1]")
        total = sum(self.split.values())
        if self.split and not math.isclose(total, 1, abs_tol=1e-6):
            raise ConfigError(f"--split: the shares add up to {total:g}, and must add up to 1")

    def shard_limit(self) -> tuple[int, bool]:
        """The size of a shard, and whether it is in bytes rather than rows."""
        size = str(self.shard_size).lower().replace("_", "").strip()
        if size.isdecimal() and int(size) > 0:
            return int(size), False
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[kmg]i?)?)b", size)
        if match and (nbytes := int(float(match[1]) * _UNITS[match[2]])):
            return nbytes, True
        raise ConfigError(
            f"--shard-size is a number of rows (50000) or a size (64MB), not {self.shard_size!r}"
        )


def _check_choice(flag: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice)
        raise ConfigError(f"{flag} is one of {listed}, not {value!r}")


def _check_count(flag: str, value: object, least: int) -> None:
    if value is not None and not (isinstance(value, int) and value >= least):
        raise ConfigError(f"{flag} must be a whole number of {least} or more, not {value!r}")
