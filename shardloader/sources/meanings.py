"""What stored numbers mean: the names of labels, the vocabulary of tokens, and their pad id."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from shardloader.errors import ConfigError, DataError
from shardloader.formats.manifest import MAX_MANIFEST_BYTES, PrepRecord
from shardloader.formats.storage.file_systems import locate
from shardloader.legacy import prepared
from shardloader.sources.corpus import Corpus

_TOKENIZER = "tokenizer.json"
_LIKE = "prepare them in one call, or prepare one with --like the other"
_ONE_LIST = (
    "give them one list of classes, with sl.Files(classes=...), a Hugging Face Dataset's "
    "align_labels_with_mapping, or `shardloader prep --like`"
)


class _Meaning(NamedTuple):
    """What one part of a source means by the numbers of a field."""

    field: str
    path: str
    kind: str
    #: Parts with the same key agree, and their names need not be read.
    key: object
    names: Callable[[], Mapping[int, str]]
    remedy: str


def check_agreement(
    corpus: Corpus, records: Collection[PrepRecord], fields: Collection[str], in_headers: bool
) -> None:
    """Refuse sources that give a number in one of these stored fields two meanings. One may have
    more classes or tokens than another. `in_headers` says whether any shard names classes."""
    meanings = [*_stored_classes(corpus, fields)] if in_headers else []
    for record in records if len(records) + len(meanings) > 1 else ():
        meanings += _prepared(record, fields)
    for field in fields:
        unlike = {meaning.key: meaning for meaning in meanings if meaning.field == field}
        known: dict[int, tuple[str, _Meaning]] = {}
        for meaning in unlike.values() if len(unlike) > 1 else ():
            for number, name in meaning.names().items():
                first_name, first = known.setdefault(number, (name, meaning))
                if name != first_name:
                    raise ConfigError(
                        f"the sources have other {meaning.kind}: in field {field!r}, {number} "
                        f"means {first_name!r} in {first.path} and {name!r} in {meaning.path}; "
                        f"{meaning.remedy}; to join the numbers as they are, give the field as "
                        f"sl.Field({field!r}, classes=False)"
                    )


def pad_id(records: Iterable[PrepRecord], field: str) -> int | None:
    """The pad id of a stored field, if `prepare` made it with a tokenizer that has one."""
    found = {}
    for folder, content, _ in (record for record in records if field in _token_fields(record)):
        if "pad" in content:
            found[content["pad"]] = folder
        elif _TOKENIZER in content["files"]:
            found[prepared.pad_id(content, _load(folder, _TOKENIZER).decode())] = folder
    found.pop(None, None)
    if len(found) > 1:
        each = " and ".join(f"{pad} in {folder}" for pad, folder in found.items())
        raise ConfigError(
            f"the pad id of field {field!r} is {each}; choose one with sl.Field({field!r}, pad=...)"
        )
    return next(iter(found), None)


def _stored_classes(corpus: Corpus, fields: Collection[str]) -> Iterator[_Meaning]:
    """The classes that the shards' headers name. Of each folder, at least one header is read."""
    folders = set()
    for shard in corpus.shards:
        folder = shard.path.rpartition("/")[0]
        if folder not in folders and not shard.info:
            described = corpus._described(shard)
            shard = shard if isinstance(described, DataError) else described
        folders.add(folder)
        for name, field in shard.info.schema.items() if shard.info else ():
            if field.classes and name in fields:
                names = partial(_numbered, field.classes)
                yield _Meaning(name, shard.path, "classes", field.classes, names, _ONE_LIST)


def _prepared(record: PrepRecord, fields: Collection[str]) -> Iterator[_Meaning]:
    folder, content, renamed = record
    if "classes.json" in content["files"] and set(fields) - _token_fields(record):
        for name, classes in _parsed(folder, "classes.json")["classes"].items():
            name, names = renamed.get(name, name), partial(_numbered, classes)
            yield _Meaning(name, folder, "classes", tuple(classes), names, _LIKE)
    if tokens := _token_fields(record).intersection(fields):
        file = next((n for n in (_TOKENIZER, "vocab.json") if n in content["files"]), None)
        key = content.get("tokenizer_digest")
        key = key or (file and hashlib.sha256(_load(folder, file)).hexdigest())
        vocabulary = cache(partial(_vocabulary, folder, file))
        for name in tokens:
            yield _Meaning(name, folder, "vocabularies", key, vocabulary, _LIKE)


def _token_fields(record: PrepRecord) -> set[str]:
    encoding = record.content["encoding"]
    names = [*encoding["tokenize"].values()]
    if isinstance(completions := encoding.get("completion"), list):
        names += [f"{name}_ids" for name in completions]
    elif encoding.get("chat") or encoding.get("prompt"):
        names.append("ids")
    return {record.renamed.get(name, name) for name in names}


def _vocabulary(folder: str, file: str | None) -> dict[int, str]:
    if file is None:
        return {byte: f"the byte {byte}" for byte in range(256)}
    content = _parsed(folder, file)
    if file != _TOKENIZER:
        return _numbered(content["tokens"])
    vocab = content["model"]["vocab"]  # a Unigram model lists its tokens with their scores
    if isinstance(vocab, dict):
        names = {number: token for token, number in vocab.items()}
    else:
        names = _numbered(token for token, _ in vocab)
    return names | {token["id"]: token["content"] for token in content.get("added_tokens", ())}


def _numbered(names: Iterable[str]) -> dict[int, str]:
    return dict(enumerate(names))


def _parsed(folder: str, name: str) -> Any:
    text = _load(folder, name)
    try:
        return json.loads(text)
    except ValueError as error:
        raise DataError(f"{folder}: its {name} is damaged ({error}); copy it again") from None


def _load(folder: str, name: str) -> bytes:
    fs, folder = locate(folder)
    try:
        if text := fs.load(fs.join(folder, name), MAX_MANIFEST_BYTES):
            return text
    except OSError as error:
        raise DataError(f"{folder}: its {name} cannot be read ({error})") from error
    raise DataError(
        f"{folder}: its prep.json lists {name}, which tells what the numbers in its shards mean "
        "and is missing; copy it again"
    )
