"""The data that is measured on, as shards. Each kind is generated once, from fixed seeds."""

import os
import re
import shutil
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import shardloader as sl
from benchmarks.settings import PUBLIC_TEXT, home, scaled, setting
from benchmarks.storage import kept
from shardloader.formats.manifest import read_manifest, write_manifest
from shardloader.formats.storage.file_systems import ROW_LENGTHS

SHARDS = 8
SENTENCE_ROWS = scaled(50_000, 1_000)
TABULAR_ROWS = scaled(100_000, 2_000)
WIDE_ROWS = scaled(40_000, 600)
IMAGE_ROWS = scaled(1_024, 16)
SPEECH_ROWS = scaled(256, 16)
PYTHON_ROWS = scaled(400, 32)
ID_FIELDS, CATEGORIES = [f"id{number}" for number in range(26)], 1_000


def _find_text() -> Path:
    if setting("text"):
        return Path(setting("text")).absolute()
    if (novels := PUBLIC_TEXT / "novels.paragraphs.txt").exists():
        return novels
    path = home() / "python-documentation-topics.txt"
    if not path.exists():
        paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(filter(None, paragraphs)) + "\n", "utf-8")
    return path


NOVELS = _find_text()
# In folder names, so that shards of one text are never taken for those of another.
TEXT_TAG = f"{zlib.crc32(NOVELS.read_bytes()):08x}"


def word_ids(lines: Sequence[str]) -> list[np.ndarray]:
    """Each line's words and punctuation marks, numbered from 1 as they first appear."""
    ids: dict[str, int] = {}
    words = (re.findall(r"\w+|[^\w\s]", line.lower()) for line in lines)
    return [np.array([ids.setdefault(w, len(ids) + 1) for w in line], np.int32) for line in words]


@cache
def text_sentences() -> list[np.ndarray]:
    lines = NOVELS.read_text("utf-8").splitlines()
    found = word_ids([part for line in lines for part in re.split(r"(?<=[.!?])\s+", line)])
    return [sentence for sentence in found if len(sentence)]


def write_shards(folder: Path, shards: int, rows: int, columns: Callable, ragged=()) -> None:
    """`columns(generator, rows)` gives a shard's fields."""
    generator = np.random.default_rng(0)
    with sl.ShardWriter(folder, ragged=ragged, shard_rows=rows) as writer:
        for _ in range(shards):
            writer.write_batch(columns(generator, rows))


def copies(source: Path, count: int, link: bool = False) -> Path:
    """A corpus of `count` shards with a manifest, made of the source's shards over and over."""

    def build(folder: Path) -> None:
        originals, infos = list(read_manifest(source).items()), {}
        for number in range(count):
            name, copy = f"shard-{number:06d}.npz", os.link if link else shutil.copyfile
            original, infos[name] = originals[number % len(originals)]
            copy(source / original, folder / name)
        write_manifest(folder, infos)
        if (source / ROW_LENGTHS).exists():  # It goes by the shards' checksums, not their names.
            shutil.copy(source / ROW_LENGTHS, folder)

    return kept(f"{count}-{'links' if link else 'copies'}-of-{source.name}", build)


def _workload(name: str, shards: int, rows: int, columns: Callable, ragged=()) -> Path:
    def build(folder: Path) -> None:
        write_shards(folder, shards, rows, columns, ragged)

    return kept(f"{name}-{shards}x{rows}", build)


def sentences(rows: int = SENTENCE_ROWS, shards: int = SHARDS) -> Path:
    """Sentences drawn from the text: int32 `ids`, and as `label` the third they come from."""

    def columns(generator: np.random.Generator, rows: int) -> dict:
        text = text_sentences()
        drawn = generator.integers(len(text), size=rows)
        return {"ids": [text[i] for i in drawn], "label": drawn * 3 // len(text)}

    return _workload(f"sentences-{TEXT_TAG}", shards, rows, columns, ["ids"])


def tabular(rows: int = TABULAR_ROWS, shards: int = SHARDS, width: int = 64) -> Path:
    def columns(generator: np.random.Generator, rows: int) -> dict:
        return {"x": generator.random((rows, width), np.float32)}

    return _workload("tabular" if width == 64 else f"table-of-{width}", shards, rows, columns)


def clicks() -> Path:
    """28 fields, as a recommender has them: 26 int32 ids, 13 float32 `numbers`, and a `label`."""

    def columns(generator: np.random.Generator, rows: int) -> dict:
        ids = {
            name: generator.integers(CATEGORIES, size=rows, dtype=np.int32) for name in ID_FIELDS
        }
        label = generator.integers(2, size=rows).astype(np.float32)
        return ids | {"numbers": generator.random((rows, 13), np.float32), "label": label}

    return _workload("clicks", SHARDS, TABULAR_ROWS, columns)


def images(rows: int = IMAGE_ROWS, shards: int = SHARDS) -> Path:
    def columns(generator: np.random.Generator, rows: int) -> dict:
        return {"image": generator.integers(256, size=(rows, 3, 224, 224), dtype=np.uint8)}

    return _workload("images", shards, rows, columns)


def speech(rows: int = SPEECH_ROWS, shards: int = SHARDS) -> Path:
    def columns(generator: np.random.Generator, rows: int) -> dict:
        lengths = generator.integers(100, 1_601, rows)
        return {"frames": [generator.random((n, 80), np.float32) for n in lengths]}

    return _workload("speech", shards, rows, columns, ["frames"])
