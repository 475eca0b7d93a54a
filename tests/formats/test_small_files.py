"""Small shards are looked at and read many at a time."""

import logging
import os

import numpy as np
import pytest

import shardloader as sl
from shardloader.formats import shards
from shardloader.memory import mapping


def test_many_files_are_seen_as_stat_sees_each(tmp_path):
    contents = {"empty": b"", "small": b"abc", "large": b"abcd"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    os.utime(tmp_path / "small", ns=(0, -5))
    os.mkfifo(tmp_path / "pipe")
    paths = [str(tmp_path / name) for name in (*contents, "pipe", "missing", ".")]
    found = mapping.look_at(paths, limit=4)
    assert [own.content for own in found[:3]] == [b"", b"abc", None]
    assert found[3:] == [None] * 3
    for path, own in zip(paths, found[:3], strict=False):
        assert mapping.version_of(own) == mapping.version_of(os.stat(path))


@pytest.mark.parametrize("native", [True, False])
def test_a_missing_one_among_many_is_named(tmp_path, monkeypatch, native):
    if not native:
        monkeypatch.setattr(mapping, "native_guard", None)
    for number in range(70):
        np.save(tmp_path / f"{number}.npy", np.full(2, number))
    with sl.load(tmp_path, 140, workers=0) as loader:
        assert next(iter(loader))["data"].tolist() == np.arange(70).repeat(2).tolist()
    with sl.load(tmp_path, 140, workers=0) as loader:
        (tmp_path / "33.npy").unlink()
        with pytest.raises(sl.DataError, match=r"33\.npy: the file is missing"):
            next(iter(loader))


def test_sliding_reads_each_header_once(tmp_path, monkeypatch):
    for number in range(3):
        np.savez(tmp_path / f"{number}.npz", y=np.arange(9), series=np.zeros(9, int))
    described, describe = [], shards.NumpyReader.describe
    monkeypatch.setattr(
        shards.NumpyReader, "describe", lambda self: described.append(self) or describe(self)
    )
    with sl.load(sl.Sliding(tmp_path, {"y": range(4)}, group="series"), 8, workers=0) as loader:
        assert sum(len(batch["y"]) for batch in loader) == 24
    assert len(described) == 3


def test_sliding_is_not_advised_to_shuffle_its_stored_rows(tmp_path, caplog):
    np.savez_compressed(tmp_path / "series.npz", y=np.arange(100))
    with (
        caplog.at_level(logging.WARNING, "shardloader"),
        sl.load(sl.Sliding(tmp_path, 4), 8, shuffle=True, window=16, workers=0) as loader,
    ):
        next(iter(loader))
    assert "hardly mixed" in caplog.text
    assert "--shuffle" not in caplog.text
