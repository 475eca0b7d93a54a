import json

import numpy as np
import pytest

from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import read
from shardloader.formats.storage.listing import list_shards
from shardloader.formats.write.writer import ShardWriter


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def names(source):
    return [shard.name for shard in list_shards(source)]


def test_a_folder_gives_its_shards_in_natural_order_and_nothing_else(tmp_path):
    touch(tmp_path, "s10.npy", "s2.npz", "S1.PARQUET", "vocab.json", "._s2.npz")
    assert names(tmp_path) == ["S1.PARQUET", "s2.npz", "s10.npy"]
    assert names(tmp_path / "*") == names(tmp_path)
    touch(tmp_path, "old/s0.npy")
    assert names(tmp_path / "**" / "*.npy") == ["old/s0.npy", "s10.npy"]


def test_a_list_keeps_its_order_and_paths_are_absolute(tmp_path, monkeypatch):
    touch(tmp_path, "a.npy", "b.npy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    paths = [shard.path for shard in list_shards(["b.npy", "~/a.npy"])]
    assert paths == [str(tmp_path / "b.npy"), str(tmp_path / "a.npy")]


def test_spaces_commas_brackets_and_accents_are_taken_literally(tmp_path):
    folder = tmp_path / "données [v1], final"
    touch(folder, "a [1].npy", "a 1.npy")
    assert names(folder / "a [1].npy") == ["a [1].npy"]
    assert names(folder) == names(folder / "*.npy") == ["a 1.npy", "a [1].npy"]


def test_a_pattern_may_pick_files_without_a_suffix(tmp_path):
    touch(tmp_path, "part-0", "part-1")
    assert names(tmp_path / "part-*") == ["part-0", "part-1"]


def test_a_folder_of_splits_names_them(tmp_path):
    touch(tmp_path, "train/a.npy", "val/a.npy", "vocab.json")
    with pytest.raises(ConfigError, match="the folders 'train', 'val'; load one"):
        list_shards(tmp_path)
    assert names(tmp_path / "{*}") == ["train/a.npy", "val/a.npy"]


@pytest.mark.parametrize(
    ("source", "message"),
    [("", "holds only 'a.txt'"), ("*.npy", "no files match"), ("nowhere", "no such file")],
)
def test_no_match_is_an_error(tmp_path, source, message):
    touch(tmp_path, "a.txt")
    with pytest.raises(ConfigError, match=message):
        list_shards(tmp_path / source)


@pytest.mark.parametrize("source", [[], "", None, 3, [["a"]], np.zeros(2)])
def test_what_is_no_source_is_an_error(source):
    with pytest.raises(ConfigError, match="folder, file, glob or URL"):
        list_shards(source)


@pytest.fixture
def corpus(tmp_path):
    with ShardWriter(tmp_path, shard_rows=2) as writer:
        writer.write_batch({"ids": [[1], [2, 3], [4]]})
    return tmp_path


def test_the_manifest_serves_folders_globs_and_single_files(corpus):
    np.save(corpus / "z.npy", [1])
    assert [s.info and s.info.rows for s in list_shards(corpus)] == [2, 1, None]
    assert [s.info.rows for s in list_shards(corpus / "*.npz")] == [2, 1]
    assert [s.info.rows for s in list_shards(corpus / "shard-00001.npz")] == [1]


def test_a_missing_shard_of_a_manifest_is_listed_and_fails_when_read(corpus):
    (corpus / "shard-00000.npz").unlink()
    gone, _ = list_shards(corpus)
    with pytest.raises(DataError, match=r"shard-00000\.npz: the file is missing"):
        read(gone.path, 0, 1, ReadOptions(), gone.info)


def test_another_tools_manifest_is_passed_over(corpus):
    (corpus / "manifest.json").write_text('{"files": []}')
    assert [shard.info for shard in list_shards(corpus)] == [None, None]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=2), "version 2.*upgrade"),
        (lambda m: m.pop("schema"), "damaged .no 'schema'"),
        (lambda m: m["shards"][0].update(name="../a.npz"), "not a file inside"),
        (lambda m: m["shards"][0].update(rows=3), "do not make 3 rows"),
        (lambda m: m["shards"][0].update(rows=3, blocks=[3]), "histogram"),
    ],
)
def test_a_damaged_or_newer_manifest_is_refused(corpus, change, message):
    manifest = json.loads((corpus / "manifest.json").read_text())
    change(manifest)
    (corpus / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DataError, match=rf"manifest\.json: .*{message}"):
        [dict(shard.info.lengths) for shard in list_shards(corpus)]
