"""Rows that are stored in the order of their classes, in each kind of source."""

import io
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardloader as sl
from benchmarks.settings import scaled
from benchmarks.storage import kept

CLASSES = scaled(500, 50)
ROWS = scaled(200_000, 4_000)
TAR_ROWS = scaled(50_000, 2_000)  # A tar takes 2 kB and some Python for each row.
WINDOWS = 10
FEATURES, LONGEST = 32, 32
# The classes overlap so much that a linear model gets about two rows in three right.
_CENTRES = np.random.default_rng(0).normal(0, 0.7, (CLASSES, FEATURES)).astype(np.float32)


def sorted_labels(rows: int) -> np.ndarray:
    return np.arange(rows) * CLASSES // rows


def features(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return _CENTRES[labels] + generator.standard_normal((len(labels), FEATURES), np.float32)


@cache
def in_memory(rows: int = ROWS) -> dict:
    """The label `cls`, the features `x`, and `ids`, whose length is unrelated to the label."""
    generator, labels = np.random.default_rng(1), sorted_labels(rows)
    ids = [np.ones(length, np.int32) for length in generator.integers(1, LONGEST + 1, rows)]
    return {"cls": labels, "x": features(labels, generator), "ids": ids}


def _write_shards(folder: Path, columns: dict, files: int) -> None:
    with sl.ShardWriter(
        folder, ragged=columns.keys() & {"ids"}, shard_rows=len(columns["cls"]) // files
    ) as writer:
        writer.write_batch(columns)


def shards(files: int) -> Path:
    name = f"classes-{ROWS}-in-{files}"
    return kept(name, lambda folder: _write_shards(folder, in_memory(), files))


def parquet(group_rows: int) -> Path:
    """A file for each class, without the features."""

    def build(folder: Path) -> None:
        columns, rows = in_memory(), ROWS // CLASSES
        table = pa.table({"cls": columns["cls"], "ids": columns["ids"]})
        for number in range(CLASSES):
            part = table.slice(number * rows, rows)
            pq.write_table(part, folder / f"{number}.parquet", row_group_size=group_rows)
        _index(folder)

    return kept(f"classes-{ROWS}-parquet-by-{group_rows}", build)


def tars() -> Path:
    """A tar for each class, without the features."""

    def build(folder: Path) -> None:
        columns = in_memory(TAR_ROWS)
        for label in range(CLASSES):
            with tarfile.open(folder / f"{label}.tar", "w") as archive:
                for row in np.flatnonzero(columns["cls"] == label):
                    np.save(ids := io.BytesIO(), columns["ids"][row])
                    _add_member(archive, f"{row}.cls", b"%d" % label)
                    _add_member(archive, f"{row}.npy", ids.getvalue())
        _index(folder)

    return kept(f"classes-{TAR_ROWS}-tars", build)


def _add_member(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))


def _index(folder: Path) -> None:
    command = [sys.executable, "-m", "shardloader", "index", folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
