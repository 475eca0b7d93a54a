import os
import shutil
import subprocess
import sys
import threading
import zipfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from shardloader.columns.column import DenseColumn
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe, local_copy, read
from shardloader.formats.storage.listing import INCOMPLETE, list_shards
from shardloader.formats.tokens import describe_tokens, read_tokens
from shardloader.formats.write.npz import write_npz
from shardloader.formats.write.parquet import write_parquet
from shardloader.formats.write.writer import ShardWriter
from shardloader.memory.mapping import file_origin, recording_files
from shardloader.prep.manifests import verify

VALUES = np.arange(40_000)
NOISE = np.random.default_rng(0).integers(0, 2**62, 400_000)


@pytest.fixture
def corpus(web):
    """Four shards of about 80,000 bytes."""
    with ShardWriter(web.root / "c", shard_rows=10_000) as writer:
        writer.write_batch({"x": VALUES})
    return list_shards(f"{web.url}/c")


def values(shard):
    return read(shard.path, 0, 10_000, ReadOptions(), shard.info)["x"].array


def test_a_corpus_is_downloaded_once_and_no_mapping_of_the_cache_is_kept(web, corpus):
    local = list_shards(web.root / "c")
    assert [(s.name, s.info) for s in corpus] == [(s.name, s.info) for s in local]
    assert web.served == []
    with recording_files() as mapped:
        for _ in range(2):
            np.testing.assert_array_equal(np.concatenate([values(s) for s in corpus]), VALUES)
    assert len(web.served) == 4
    assert not mapped
    assert file_origin(values(corpus[0])) is None


@pytest.mark.parametrize("source", ["c", "c/", "c/*.npz", "c/?token=a%2Fb"])
def test_a_manifest_stands_in_for_an_index_page(web, corpus, source):
    web.index_pages = False
    shards = list_shards(f"{web.url}/{source}")
    assert [s.info for s in shards] == [s.info for s in corpus]
    assert values(shards[1])[0] == 10_000
    assert web.served[0][0].endswith("npz?token=a%2Fb" if "?" in source else "npz")


def test_index_pages_are_listed_whatever_the_names(web, rows_of):
    names = ["a [1], é#.npy", "s2.npy", "s10.npy"]
    (web.root / "my data").mkdir()
    for i, name in enumerate(names):
        np.save(web.root / "my data" / name, [i])
    for source in ("my data", "my%20data/", "my data/*.npy", "**/*.npy"):
        shards = list_shards(f"{web.url}/{source}")
        assert [shard.name.removeprefix("my data/") for shard in shards] == names
        assert [rows_of(shard.path)["data"] for shard in shards] == [[0], [1], [2]]
    with pytest.raises(ConfigError, match="the folders 'my data'"):
        list_shards(web.url)
    with pytest.raises(ConfigError, match="no such file"):
        list_shards(f"{web.url}/nothing.npy")
    (web.root / "my data" / INCOMPLETE).touch()
    with pytest.raises(DataError, match="still being written"):
        list_shards(f"{web.url}/my data")


def test_dropped_and_garbled_downloads_are_tried_again(web, corpus, downloads, caplog):
    web.faults = ["drop", "drop unsized", 503, "garble", "hang up"]
    np.testing.assert_array_equal(values(corpus[0]), VALUES[:10_000])
    assert len(web.served) == 6
    assert "checksum is not the manifest's" in caplog.text
    assert len(downloads()) == 1


def test_a_busy_server_is_not_taken_for_a_missing_file(web, rows_of):
    np.save(web.root / "a.npy", [1])
    web.head_faults, web.faults = 2, [503, 503]
    assert rows_of(f"{web.url}/a.npy") == {"data": [1]}


@pytest.mark.parametrize(
    ("fault", "requests", "message"),
    [
        ("drop", 3, "failed 3 times"),
        ("garble", 3, "checksum is not the manifest's"),
        (404, 1, "missing"),
        (403, 1, "403; check the URL and credentials"),
    ],
)
def test_retries_are_bounded_and_leave_nothing(
    web, corpus, downloads, monkeypatch, fault, requests, message
):
    monkeypatch.setenv("SHARDLOADER_RETRIES", "2")
    web.faults = [fault] * 10
    with pytest.raises(DataError, match=f"^{corpus[0].path}: .*{message}"):
        values(corpus[0])
    assert len(web.served) == requests
    assert downloads() == []


def test_the_cache_keeps_to_its_cap_and_evicts_what_was_used_longest_ago(
    web, corpus, downloads, monkeypatch
):
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", "200K")
    for age, i in enumerate([0, 1, 0, 2, 0, 3, 0]):
        with local_copy(corpus[i].path, corpus[i].info) as path:
            os.utime(path, (age, age))
        assert sum(path.stat().st_size for path in downloads()) <= 200 << 10
    assert [path[-5] for path, _ in web.served] == ["0", "1", "2", "3"]


def test_a_file_in_use_is_not_evicted(corpus, monkeypatch):
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", "100K")
    with local_copy(corpus[0].path, corpus[0].info) as path:
        for shard in corpus[1:]:
            values(shard)
        assert os.path.exists(path)


def test_a_changed_remote_file_and_a_cut_cached_one_are_fetched_again(web, downloads, rows_of):
    np.save(web.root / "a.npy", [1])
    assert rows_of(f"{web.url}/a.npy") == {"data": [1]}
    downloads()[0].write_bytes(b"")
    assert rows_of(f"{web.url}/a.npy") == {"data": [1]}
    np.save(web.root / "a.npy", [2])
    os.utime(web.root / "a.npy", (1e9, 1e9))
    assert rows_of(f"{web.url}/a.npy") == {"data": [2]}


READ_ALL = """
import sys
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import read
from shardloader.formats.storage.listing import list_shards
shards = list_shards(sys.argv[1])
print(flush=True)
sys.stdin.read()
print(sum(read(s.path, 0, s.info.rows, ReadOptions(), s.info)["x"].array.sum() for s in shards))
"""


def readers(url, count):
    """Processes that start to read a corpus at the same moment."""
    command = [sys.executable, "-c", READ_ALL, url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = [subprocess.Popen(command, **pipes) for _ in range(count)]
    for process in started:
        process.stdout.readline()
    for process in started:
        process.stdin.close()
    return started


@pytest.mark.extras
@pytest.mark.parametrize(("cap", "most_downloads", "kept"), [("1M", 1, 4), ("100K", 3, 0)])
def test_processes_share_the_cache(web, corpus, downloads, monkeypatch, cap, most_downloads, kept):
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", cap)
    for process in readers(f"{web.url}/c", 3):
        with process:
            assert int(process.stdout.read()) == VALUES.sum()
    counts = Counter(path for path, _ in web.served)
    assert len(counts) == 4
    assert max(counts.values()) <= most_downloads
    # Files in use may have taken the cache past its cap, but the next download brings it back.
    np.save(web.root / "a.npy", VALUES[:10_000])
    with local_copy(f"{web.url}/a.npy"):
        assert sorted(path.suffix for path in downloads()) == [".npy"] + [".npz"] * kept


def test_a_download_that_was_killed_blocks_nobody(web, corpus, downloads):
    halfway, killed = threading.Event(), threading.Event()
    web.faults = [lambda: (halfway.set(), killed.wait(60))]
    with readers(f"{web.url}/c", 1)[0] as process:
        assert halfway.wait(60)
        process.kill()
    killed.set()
    assert [path.suffix for path in downloads()] == [".part"]
    np.testing.assert_array_equal(values(corpus[0]), VALUES[:10_000])
    assert [path.suffix for path in downloads()] == [".npz"]


def save_compressed(path, columns):
    np.savez_compressed(path, x=columns["x"].array)


@pytest.mark.parametrize("write", [write_npz, write_parquet, save_compressed])
def test_headers_and_files_larger_than_the_cache_are_read_by_range(
    web, downloads, monkeypatch, write
):
    write(web.root / "a.npz", {"x": DenseColumn(NOISE)})
    url = f"{web.url}/a.npz"
    web.faults = ["drop", None, "drop unsized"]
    info = describe(url, ReadOptions())
    assert info == describe(str(web.root / "a.npz"), ReadOptions())
    assert sum(size for _, size in web.served) < info.file_bytes / 4
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", "1M")
    rows = read(url, 300_000, 300_100, ReadOptions(), info)["x"]
    assert list(rows) == NOISE[300_000:300_100].tolist()
    assert downloads() == []


def test_without_ranges_a_file_is_downloaded_or_refused_for_its_size(web, downloads, monkeypatch):
    web.ranges = False
    NOISE.tofile(web.root / "a.bin")
    url = f"{web.url}/a.bin"
    with monkeypatch.context() as patch:
        patch.setenv("SHARDLOADER_CACHE_BYTES", "1M")
        with pytest.raises(DataError, match=r"3,200,000 bytes.*1,048,576; raise SHARDLOADER_CACHE"):
            describe_tokens(url, "i8", 0)
    assert describe_tokens(url, "i8", 0)[0] == len(NOISE)
    np.testing.assert_array_equal(read_tokens(url, 5, 90_000, "i8", 0), NOISE[5:90_000])
    assert len(downloads()) == 1


def test_remote_arrow_outlives_its_cached_file(web, downloads):
    table = pa.table({"x": NOISE})
    with pa.ipc.new_stream(str(web.root / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    info = describe(f"{web.url}/a.arrow", ReadOptions())
    column = read(f"{web.url}/a.arrow", 0, info.rows, ReadOptions(), info)["x"]
    downloads()[0].write_bytes(b"")
    np.testing.assert_array_equal(column.array, NOISE)


def test_file_and_chained_urls(web, corpus, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in (web.root / "c").iterdir():
            archive.write(path, f"c/{path.name}")
    shutil.copytree(web.root / "c", tmp_path / "moved")
    for source in (f"file://{tmp_path}/moved", f"zip://c/*.npz::{tmp_path}/all.zip"):
        shards = list_shards(source)
        assert [(s.name, s.info) for s in shards] == [(s.name, s.info) for s in corpus]
        assert values(shards[3]._replace(info=None))[0] == 30_000


@pytest.mark.parametrize(
    "name", ["SHARDLOADER_CACHE_BYTES", "SHARDLOADER_RETRIES", "SHARDLOADER_CACHE"]
)
def test_bad_settings_are_named(corpus, monkeypatch, name):
    monkeypatch.setenv(name, os.devnull)
    with pytest.raises(ConfigError, match=name):
        values(corpus[0])


def test_an_unknown_protocol_is_an_error():
    with pytest.raises(ConfigError, match="^nosuch://a/b: .*Protocol not known"):
        list_shards("nosuch://a/b")


@pytest.mark.parametrize("fault", ["drop", "hang up", 503])
def test_verify_tries_again_and_names_a_shard_that_never_arrives(web, corpus, monkeypatch, fault):
    web.faults = [fault]
    assert verify([f"{web.url}/c"]).problems == []
    monkeypatch.setenv("SHARDLOADER_RETRIES", "0")
    web.faults = [fault] * 4
    (problem,) = verify([corpus[0].path]).problems
    assert problem.startswith(f"{corpus[0].path}: the transfer failed")
