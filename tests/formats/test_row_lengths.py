import io
import json
import shutil
import struct
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.formats.manifest import read_manifest
from shardloader.formats.row_lengths import saved_lengths

from .test_token_corpora import write_pair

NAME = "manifest.lengths"


def write(folder, lengths, shard_rows=2):
    with sl.ShardWriter(folder, shard_rows=shard_rows) as writer:
        for length in lengths:
            writer.write({"ids": [7] * length, "tags": [1], "label": 0})
    return folder


def shards_of(folder):
    return [(str(folder / name), info) for name, info in read_manifest(folder).items()]


def saved(folder, field="ids"):
    found = saved_lengths(shards_of(folder), field)
    return [None if lengths is None else lengths.tolist() for lengths in found]


def index(folder, *flags):
    assert not main(["index", str(folder), *flags])


def test_the_writer_saves_each_ragged_field_in_the_narrowest_dtype(tmp_path):
    write(tmp_path, [255, 0, 256, 1, 65_536])
    for shard in tmp_path.glob("*.npz"):
        shard.unlink()
    assert saved(tmp_path) == [[255, 0], [256, 1], [65_536]]
    assert [a.dtype for a in saved_lengths(shards_of(tmp_path), "ids")] == ["u1", "u2", "u4"]
    assert saved(tmp_path, "tags") == [[1, 1], [1, 1], [1]]
    assert saved(tmp_path, "label") == saved(tmp_path, "other") == [None] * 3


def test_index_saves_shards_of_many_blocks_and_of_none(tmp_path):
    lengths = np.arange(700_000) % 3
    lengths[-1] = 300
    for name, own in {"a": lengths, "b": lengths[:0], "c": lengths[::-1]}.items():
        offsets = np.append(0, own.cumsum())
        arrays = {"ids.values": np.zeros(offsets[-1], "u1"), "ids.offsets": offsets}
        np.savez(tmp_path / name, **arrays)
    index(tmp_path)
    assert saved(tmp_path) == [lengths.tolist(), [], lengths[::-1].tolist()]


def test_index_adds_the_writers_file_to_a_folder_without_it(tmp_path):
    write(tmp_path, [1, 2, 1, 2, *range(40)])
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / NAME).unlink()
    assert saved(tmp_path) == [None] * 22
    index(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_shards_may_have_several_manifests_and_lie_in_sub_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flat, nested = write(tmp_path / "flat", [1, 2, 3]), tmp_path / "nested"
    (nested / "a=1" / "b=2").mkdir(parents=True)
    shutil.copy(write(tmp_path / "other", [4, 5]) / "shard-00000.npz", nested / "a=1" / "b=2")
    index(nested)
    first, last = shards_of(flat)
    found = saved_lengths([last, *shards_of(nested.relative_to(tmp_path)), first], "ids")
    assert [lengths.tolist() for lengths in found] == [[3], [4, 5], [1, 2]]


def test_a_stale_file_serves_only_the_shards_that_are_unchanged(tmp_path):
    old, new = write(tmp_path / "old", [1, 2, 3, 4]), write(tmp_path / "new", [1, 2, 4, 3])
    shutil.copy(old / NAME, new)
    assert saved(new) == [[1, 2], None]


def test_the_end_token_is_part_of_the_key(tmp_path):
    np.array([1, 8, 9, 2, 8, 9, 3], "<u2").tofile(tmp_path / "a.bin")
    index(tmp_path, "--eos", "9", "--dtype", "uint16")
    assert saved(tmp_path, "tokens") == [[3, 3, 1]]
    stale = (tmp_path / NAME).read_bytes()
    index(tmp_path, "--eos", "8", "--dtype", "uint16")
    assert saved(tmp_path, "tokens") == [[2, 3, 2]]
    (tmp_path / NAME).write_bytes(stale)
    assert saved(tmp_path, "tokens") == [None]


def test_megatron_pairs_with_the_same_tokens_keep_their_own_lengths(tmp_path):
    write_pair(tmp_path / "a", [[1], [2, 3]])
    write_pair(tmp_path / "b", [[1, 2], [3]])
    index(tmp_path)
    assert saved(tmp_path, "tokens") == [[1, 2], [2, 1]]


def test_damage_anywhere_loses_lengths_and_never_changes_them(tmp_path):
    file = write(tmp_path, [3, 5]) / NAME
    whole = file.read_bytes()
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for damaged in (flipped, whole[:at], whole[at + 1 :]):
            file.write_bytes(damaged)
            found = saved(tmp_path) + saved(tmp_path, "tags")
            assert found in ([None, None], [[3, 5], None], [None, [1, 1]])


@pytest.mark.parametrize(
    ("rows", "version", "expected"), [(2, 1, [3, 5]), (2, 2, None), (1, 1, None)]
)
def test_the_documented_format_is_read_if_version_and_rows_fit(tmp_path, rows, version, expected):
    ((_, info),) = shards_of(write(tmp_path, [3, 5]))
    array = bytes([3, 5])[:rows]
    table = json.dumps({info.checksum: {"ids": [0, rows, 1, zlib.crc32(array)]}}).encode()
    footer = struct.pack("<QII", len(table), zlib.crc32(table), version) + b"SLROWLEN"
    (tmp_path / NAME).write_bytes(array + table + footer)
    assert saved(tmp_path) == [expected]


def test_without_a_ragged_field_there_is_no_file(tmp_path):
    with sl.ShardWriter(tmp_path / "dense") as writer:
        writer.write({"label": 1, "text": "a"})
    assert not (tmp_path / "dense" / NAME).exists()
    folder = write(tmp_path / "replaced", [1])
    for name in "shard-00000.npz", "manifest.json":
        (folder / name).unlink()
    pq.write_table(pa.table({"label": [1, 2]}), folder / "a.parquet")
    index(folder)
    assert not (folder / NAME).exists()


def test_prepare_saves_each_split_and_overwrites_its_file(tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out"
    source.write_text("".join(json.dumps({"ids": [1] * n}) + "\n" for n in range(1, 11)))
    sl.prepare(source, out, split={"train": 0.5, "val": 0.5})
    for split in ("train", "val"):
        (batch,) = sl.load(out / split, 10)
        assert saved(out / split) == [batch["ids"].sum(axis=1).tolist()]
    sl.prepare(source, out, overwrite=True)
    assert list(out.rglob(NAME)) == [out / NAME]
    assert saved(out) == [list(range(1, 11))]


def test_the_file_is_not_taken_for_data(tmp_path, caplog):
    folder = write(tmp_path / "in", [1, 2, 3])
    for number, source in enumerate((folder, f"{folder}/*")):
        assert sl.prepare(source, tmp_path / str(number)).rows == 3
        assert len(list(sl.load(source, 1))) == 3
        assert not main(["verify", str(source)])
    (folder / "manifest.json").unlink()
    for shard in folder.glob("*.npz"):
        shard.rename(shard.with_suffix(""))
    assert len(list(sl.load(f"{folder}/*", 1))) == 3
    assert not caplog.records


def test_plain_and_compressed_tars_are_saved(tmp_path):
    for name, mode in (("a.tar", "w"), ("b.tar.gz", "w:gz")):
        with tarfile.open(tmp_path / name, mode) as tar:
            for length in (3, 1, 2):
                np.save(member := io.BytesIO(), np.zeros(length))
                entry = tarfile.TarInfo(f"{length}.npy")
                entry.size = member.tell()
                tar.addfile(entry, io.BytesIO(member.getvalue()))
    index(tmp_path)
    assert saved(tmp_path, "npy") == [[3, 1, 2]] * 2
