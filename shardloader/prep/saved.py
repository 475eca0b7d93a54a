"""The files beside the shards that say how they were made, and that `--like` reads back."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardloader.errors import ConfigError, DataError
from shardloader.formats.storage.atomic import atomic_file
from shardloader.prep.settings import Encoding

VERSION = 1
RECORD, VOCABULARY, CLASSES, TOKENIZER = "prep.json", "vocab.json", "classes.json", "tokenizer.json"


@dataclass(frozen=True)
class Saved:
    """`encoding.types` holds every field's type, so that a test set gets the same ones."""

    encoding: Encoding
    vocabulary: list[str] | None = None
    classes: dict[str, list[str]] = field(default_factory=dict)
    tokenizer: str | None = None  # the content of a tokenizer.json

    def write(self, folder: Path, splits: list[str]) -> None:
        files = []
        if self.vocabulary is not None:
            files.append(_write(folder / VOCABULARY, tokens=self.vocabulary))
        if self.classes:
            files.append(_write(folder / CLASSES, classes=self.classes))
        if self.tokenizer is not None:
            with atomic_file(folder / TOKENIZER) as file:
                file.write(self.tokenizer.encode())
            files.append(TOKENIZER)
        _write(folder / RECORD, encoding=vars(self.encoding), splits=splits, files=files)


def read_saved(like: Path) -> Saved:
    """From a prepared folder, or from one of its splits."""
    folder = like if (like / RECORD).is_file() or not like.is_dir() else like.resolve().parent
    if not (folder / RECORD).is_file():
        raise ConfigError(
            f"--like {like}: it has no {RECORD}; give a folder that `shardloader prep` made"
        )
    try:
        record = _read(folder / RECORD)
        files = record["files"]
        saved = Saved(
            Encoding(**record["encoding"]),
            _strings(_read(folder / VOCABULARY)["tokens"]) if VOCABULARY in files else None,
            _read(folder / CLASSES)["classes"] if CLASSES in files else {},
            (folder / TOKENIZER).read_text("utf-8") if TOKENIZER in files else None,
        )
        for names in saved.classes.values():
            _strings(names)
    except DataError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"--like {like}: its saved files are missing or damaged ({error}); copy them again"
        ) from None
    return saved


def owned_names(folder: Path) -> list[str]:
    """The record in a folder, and the files and split folders that it lists."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        listed = [name for name in record["splits"] + record["files"] if Path(name).stem]
        return [RECORD, *(name for name in listed if name == Path(name).name and name[0] != ".")]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []


def _strings(values: Any) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise TypeError("a list of strings was expected")
    return values


def _write(path: Path, **content: Any) -> str:
    document = {"format": f"shardloader-{path.stem}", "version": VERSION, **content}
    text = json.dumps(document, ensure_ascii=False, indent=1, default=str) + "\n"
    with atomic_file(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
    return path.name


def _read(path: Path) -> Any:
    document = json.loads(path.read_bytes())
    if document["version"] > VERSION:
        raise DataError(
            f"{path}: has format version {document['version']}, and this release reads version "
            f"{VERSION}; upgrade shardloader"
        )
    return document
