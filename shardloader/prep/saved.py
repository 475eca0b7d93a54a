"""The files beside the shards that say how they were made, and that `--like` reads back."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardloader.errors import ConfigError, DataError
from shardloader.formats.storage.atomic import atomic_file
from shardloader.legacy.prepared import older_form
from shardloader.prep.settings import EncodeSettings

VERSION = 3  # of prep.json; a file has the first version that can hold its settings
RECORD, VOCABULARY, CLASSES, TOKENIZER = "prep.json", "vocab.json", "classes.json", "tokenizer.json"


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, Any]  # the template's variables, such as `eos_token`
    escapes_tokens: bool  # whether a special token that a message spells is to stay text
    stop_tokens: list[str] = field(default_factory=list)  # by the model's generation config
    tool_source: str | None = None  # if chats with tools have a template of their own


@dataclass(frozen=True)
class RunRecord:
    """What a later call needs to recognise a corpus as its own, and to describe it."""

    job: str  # a hash of the settings and of the inputs' names, sizes and times
    truncated: dict[str, int] = field(default_factory=dict)
    dropped: int = 0
    unanswered: int = 0


@dataclass(frozen=True)
class SavedSettings:
    """What `--like` reuses. `encoding.types` has every field's type, not only the chosen ones."""

    encoding: EncodeSettings
    vocabulary: list[str] | None = None
    classes: dict[str, list[str]] = field(default_factory=dict)
    tokenizer: str | None = None  # the content of a tokenizer.json
    template: ChatTemplate | None = None
    pad: int | None = None  # of the tokenizer.json; `load` pads with it
    run: RunRecord | None = field(
        default=None, repr=False
    )  # The repr identifies a run with --like.

    def write(self, folder: Path, splits: list[str], shuffled: bool) -> None:
        """Write the files. Each split gets its own, so that its folder can be copied alone."""
        for split in splits:  # a random part of the rows is no more a series than shuffled rows
            replace(self, run=None).write(folder / split, [], shuffled or len(splits) > 1)
        files = []
        if self.vocabulary is not None:
            files.append(_write(folder / VOCABULARY, tokens=self.vocabulary))
        if self.classes:
            files.append(_write(folder / CLASSES, classes=self.classes))
        if self.tokenizer is not None:
            with atomic_file(folder / TOKENIZER) as file:
                file.write(self.tokenizer.encode())
            files.append(TOKENIZER)
        older = older_form(vars(self.encoding), bool(self.template))
        version, encoding = older or (VERSION, vars(self.encoding))
        record: dict[str, Any] = {"encoding": encoding, "splits": splits, "files": files}
        if self.tokenizer is not None:  # `load` compares digests before it reads vocabularies
            digest = hashlib.sha256(self.tokenizer.encode()).hexdigest()
            record |= {"pad": self.pad, "tokenizer_digest": digest}
        if shuffled:  # so that `Sliding` can refuse it
            record["shuffled"] = True
        if self.template:
            record["chat_template"] = vars(self.template)
        if self.run:
            record["run"] = vars(self.run)
        _write(folder / RECORD, version, **record)


def read_saved(like: Path) -> SavedSettings:
    """Read the saved settings of a prepared folder, given that folder or one of its splits."""
    folder = like if (like / RECORD).is_file() or not like.is_dir() else like.resolve().parent
    if not (folder / RECORD).is_file():
        raise ConfigError(
            f"--like {like}: it has no {RECORD}; give a folder that `shardloader prep` made"
        )
    try:
        record = _read(folder / RECORD)
        files = record["files"]
        saved = SavedSettings(
            EncodeSettings(**record["encoding"]),
            _strings(_read(folder / VOCABULARY)["tokens"]) if VOCABULARY in files else None,
            _read(folder / CLASSES)["classes"] if CLASSES in files else {},
            (folder / TOKENIZER).read_text("utf-8") if TOKENIZER in files else None,
            ChatTemplate(**record["chat_template"]) if "chat_template" in record else None,
            record.get("pad"),
            RunRecord(**record["run"]) if "run" in record else None,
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
    """The names of prep.json and of the files and splits that it lists. Empty without it."""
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


def _write(path: Path, version: int = 1, **content: Any) -> str:
    document = {"format": f"shardloader-{path.stem}", "version": version, **content}
    text = json.dumps(document, ensure_ascii=False, indent=1, default=str) + "\n"
    with atomic_file(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
    return path.name


def _read(path: Path) -> Any:
    document = json.loads(path.read_bytes())
    newest = VERSION if path.name == RECORD else 1
    if document["version"] > newest:
        raise DataError(
            f"{path}: has format version {document['version']}, and this release reads version "
            f"{newest}; upgrade shardloader"
        )
    return document
