"""What `prepare` was asked to do, checked once."""

import codecs
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from shardloader.arguments import whole_number
from shardloader.errors import ConfigError
from shardloader.prep.advice import type_flag

INPUT_FORMATS = ("text", "csv", "tsv", "json", "jsonl", "parquet", "arrow", "npy", "npz")
OUTPUT_FORMATS = ("npz", "parquet")
Transform = Callable[[dict[str, Any]], Mapping[str, Any] | None]
T = TypeVar("T", "ReadSettings", "EncodeSettings", "WriteSettings")

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@lru_cache(1 << 14)
def fold(name: str) -> str:
    """A name in a form that ignores letter case, spacing and Unicode composition."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def from_arguments(kind: type[T], arguments: Mapping[str, Any]) -> T:
    """The settings of this kind, from the keywords of `prepare` that have the same names."""
    given = {each.name: arguments[each.name] for each in fields(kind) if each.name in arguments}
    for name, convert in _CONVERTERS.items():
        if name in given:
            given[name] = convert(given[name])
    return kind(**given)


def _as_names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """Names from a list, or from a string with commas. A comma before a space is in a name."""
    return tuple(re.split(r",(?=\S)", names) if isinstance(names, str) else names or ())


def _as_outputs(tokenize: str | Iterable[str] | Mapping[str, str] | None) -> dict[str, str]:
    """`{field: output}` from a mapping, or from strings like `text` and `text:ids`."""
    if isinstance(tokenize, Mapping):
        return dict(tokenize)
    outputs = {}
    for entry in _as_names(tokenize):
        name, output = entry.rsplit(":", 1) if ":" in entry else (entry, entry)
        if not name or not output or name in outputs:
            raise ConfigError(f"--tokenize takes FIELD or FIELD:OUT, once a field, not {entry!r}")
        outputs[name] = output
    return outputs


def _as_completion(names: Any) -> Any:
    """One name as a string and several as a list, which is how prep.json has them."""
    if not (names and isinstance(names, str | list | tuple)):
        return names
    listed = list(_as_names(names))
    return listed if len(listed) > 1 else listed[0]


def _as_types(types: Mapping[str, Any] | None) -> dict[str, str]:
    """Each type as "text" or as the name of a NumPy number type."""
    named = {}
    for name, kind in (types or {}).items():
        try:
            dtype = np.dtype(str if isinstance(kind, str) and kind in ("text", "string") else kind)
        except (TypeError, ValueError, SyntaxError):
            dtype = np.dtype(object)
        if dtype.kind != "U" and not (dtype.kind in "biuf" and dtype.itemsize <= 8):
            raise ConfigError(
                f"{type_flag(name, str(kind))}: use text, bool, or a number type like int32"
            )
        named[name] = "text" if dtype.kind == "U" else dtype.name
    return named


# For the keywords that can be given in more than one form.
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("names", "fields", "classes"), _as_names),
    **dict.fromkeys(("fill", "split"), lambda by_name: dict(by_name or {})),
    "tokenize": _as_outputs,
    "completion": _as_completion,
    "tokenizer": lambda path: None if path is None else os.fspath(path),
    "types": _as_types,
    "eos": lambda eos: None if eos is False else eos.item() if isinstance(eos, np.integer) else eos,
}


@dataclass(frozen=True)
class ReadSettings:
    """How input files are parsed. None means "work it out from the file"."""

    input_format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    skip_lines: int | None = None
    names: tuple[str, ...] = ()
    decimal: str | None = None
    keep_blank: bool | None = None
    allow_pickle: bool = False
    fields: tuple[str, ...] = ()
    as_text: tuple[str, ...] = ()
    filled: tuple[str, ...] = ()
    totals: str | None = None
    class_spellings: str | None = None
    as_records: bool = False  # for a transform: objects stay nested
    # These may hold parts of a chat. The repr identifies a run, and a set has no fixed order.
    chat_keys: frozenset[str] = field(default=frozenset(), repr=False)
    # If set, only the types of the other fields are looked at, so a reader may leave them empty.
    needed: frozenset[str] | None = None

    def __post_init__(self) -> None:
        _check_choice("--input-format", self.input_format, (None, *INPUT_FORMATS, "files"))
        _check_choice("--decimal", self.decimal, (None, ".", ","))
        _check_choice("--totals", self.totals, (None, "keep", "drop"))
        _check_choice("--class-spellings", self.class_spellings, (None, "keep", "join"))
        whole_number(self.skip_lines or 0, "--skip-lines", 0)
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

    def needs(self, key: str) -> bool:
        return self.wants(key) and (self.needed is None or key in self.needed)

    def wants(self, name: str) -> bool:
        """Whether to read a field. Choosing `a` reads `a.b`, and choosing `a.b` reads `a`."""
        dotted = fold(name) + "."
        chosen = (fold(wanted) + "." for wanted in self.fields)
        return not self.fields or any(dotted.startswith(c) or c.startswith(dotted) for c in chosen)


@dataclass(frozen=True)
class EncodeSettings:
    """How parsed fields become stored ones."""

    tokenize: dict[str, str] = field(default_factory=dict)
    tokenizer: str | None = None
    vocab_size: int | None = None
    keep_text: bool = False
    classes: tuple[str, ...] = ()
    max_length: int | None = None
    types: dict[str, str] = field(default_factory=dict)
    fill: dict[str, Any] = field(default_factory=dict)
    prompt: str | None = None
    completion: str | list[str] | None = None
    chat: str | None = None
    eos: bool | str | int | None = None
    stratify: str | None = None
    group: str | None = None
    transform: str | None = None  # only its name

    @property
    def masked(self) -> tuple[str, ...]:
        """The fields from which `ids` and `loss_mask` are made."""
        return tuple(name for name in (self.prompt, *self.completions, self.chat) if name)

    @property
    def completions(self) -> tuple[str, ...]:
        names = self.completion
        return tuple(names) if isinstance(names, list) else () if names is None else (names,)

    @property
    def split_by(self) -> tuple[str, ...]:
        return tuple(name for name in (self.stratify, self.group) if name)

    def __post_init__(self) -> None:
        for flag in ("prompt", "chat", "stratify", "group"):
            if not isinstance(name := getattr(self, flag), str | None) or name == "":
                raise ConfigError(f"--{flag} takes the name of one field, not {name!r}")
        names = self.completions
        if self.completion == [] or not all(name and isinstance(name, str) for name in names):
            raise ConfigError(f"--completion takes names of fields, not {self.completion!r}")
        if len(set(map(fold, names))) < len(names):
            raise ConfigError(f"--completion names a field twice: {', '.join(names)}")
        if len(names) == 1 and not self.prompt:
            raise ConfigError("--completion needs --prompt, or a second field that starts like it")
        if (self.prompt or names) and self.chat:
            raise ConfigError("--chat and --prompt both make 'ids' and 'loss_mask'; choose one")
        is_id = isinstance(self.eos, int) and 0 <= self.eos < 2**31
        if not (self.eos is None or is_id or (self.eos and isinstance(self.eos, str))):
            raise ConfigError(f"--eos is a token, or an id of 0 or more, not {self.eos!r}")
        check_count("--max-length", self.max_length, 1)
        check_count("--vocab-size", self.vocab_size, 3)
        for name in set(map(fold, self.classes)) & set(map(fold, (*self.tokenize, *self.masked))):
            raise ConfigError(f"field {name!r} is both tokenized and in --classes; choose one")


@dataclass(frozen=True)
class WriteSettings:
    """How rows are spread over folders and files."""

    format: str = "npz"
    split: dict[str, float] = field(default_factory=dict)
    shuffle: bool = False
    seed: int = 0
    shard_size: int | str = "32MB"

    def __post_init__(self) -> None:
        _check_choice("--format", self.format, OUTPUT_FORMATS)
        check_count("--seed", self.seed, 0)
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


def check_count(flag: str, value: object, least: int) -> None:
    if value is not None and not (isinstance(value, int) and value >= least):
        raise ConfigError(f"{flag} must be a whole number of {least} or more, not {value!r}")
