"""A server that is down, busy or forbidding is an error, and is never taken for damaged data."""

import errno
import io
import tarfile
from email.utils import formatdate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.formats.storage import content, remote


@pytest.fixture(autouse=True)
def one_retry(monkeypatch):
    monkeypatch.setenv("SHARDLOADER_RETRIES", "1")


@pytest.fixture
def corpus(web):
    with sl.ShardWriter(web.root / "c", shard_rows=4) as writer:
        writer.write_batch({"x": np.arange(12)})
    return f"{web.url}/c"


@pytest.fixture
def photos(web):
    for name in ("cat/1.txt", "dog/2.txt"):
        (path := web.root / "f" / name).parent.mkdir(parents=True)
        path.write_text(name)
    return f"{web.url}/f/"


@pytest.mark.parametrize("fault", [401, 403, 429, 503, "hang up", "drop", "drop unsized"])
def test_an_outage_is_not_skipped_and_the_loader_goes_on_after_it(web, corpus, fault):
    with sl.load(corpus, 4, window=4, workers=0, on_error="skip") as loader:
        web.faults = [None] + [fault] * 9
        rows, batches = [], iter(loader)
        with pytest.raises(sl.DataError, match=r"00001\.npz: .*(status 40|transfer failed)"):
            rows.extend(row for batch in batches for row in batch["x"])
        web.faults = []
        rows.extend(row for batch in batches for row in batch["x"])
        assert rows == list(range(12)) and not loader.stats().skipped_rows


def test_a_refused_connection_is_not_skipped(web, corpus):
    with sl.load(corpus, 4, workers=0, on_error="skip") as loader:
        web.shutdown()
        web.server_close()
        with pytest.raises(sl.DataError, match="transfer failed"):
            list(loader)


@pytest.mark.parametrize("change", [None, lambda data: data[:-1], lambda data: data[::-1]])
def test_a_missing_or_damaged_remote_shard_is_skipped(web, corpus, loaded, change):
    path = web.root / "c/shard-00001.npz"
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert loaded(corpus, on_error="skip") == {"x": [0, 1, 2, 3, 8, 9, 10, 11]}


@pytest.mark.extras
@pytest.mark.parametrize("fault", [403, 503])
@pytest.mark.parametrize("kind", ["npz", "parquet", "tar"])
def test_an_outage_between_reads_by_range_is_not_damage(web, monkeypatch, loaded, kind, fault):
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", "100K")
    noise, path = np.random.default_rng(0).integers(0, 2**62, 40_000), web.root / f"a.{kind}"
    if kind == "tar":
        with tarfile.open(path, "w") as tar:
            (member := tarfile.TarInfo("0.bin")).size = noise.nbytes
            tar.addfile(member, io.BytesIO(noise.data))
    else:
        np.savez(path, x=noise) if kind == "npz" else pq.write_table(pa.table({"x": noise}), path)
    for good in range(100):
        web.faults = [None] * good + [fault] * 9
        try:
            loaded(f"{web.url}/a.{kind}", 40_000, on_error="skip")
            break
        except sl.DataError as error:
            assert str(fault) in str(error) and "skip" not in str(error)
    assert 1 < good < 99


@pytest.mark.parametrize("fault", [403, 503])
def test_an_outage_is_not_skipped_among_files(web, photos, loaded, fault):
    web.faults = [None] + [fault] * 9
    with pytest.raises(sl.DataError, match=f"txt: .*{fault}"):
        loaded(sl.Files(photos), 1, on_error="skip")


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ESTALE, errno.ENOTCONN])
def test_a_mount_that_fails_is_not_skipped(web, corpus, monkeypatch, loaded, code):
    def failing(path, mode):
        if path.endswith("00001.npz"):
            raise OSError(code, "it failed")
        return open(path, mode)

    monkeypatch.setattr(content, "open", failing, raising=False)
    monkeypatch.setattr(content, "look_at", lambda paths, limit: [None] * len(paths))
    with pytest.raises(sl.DataError, match=r"00001\.npz: the file cannot be read \(it failed"):
        loaded(web.root / "c", on_error="skip")


@pytest.mark.parametrize(("header", "wait"), [("20", 20), (None, 200), ("soon", 0)])
def test_retry_after_is_heeded(web, corpus, monkeypatch, loaded, header, wait):
    waits = []
    monkeypatch.setattr(remote, "sleep", waits.append)
    monkeypatch.setattr(remote, "time", lambda: 1e9)
    web.faults, web.retry_after = [429], header or formatdate(1e9 + wait, usegmt=True)
    assert loaded(corpus) == {"x": list(range(12))}
    assert waits == [wait]


def test_a_wait_of_hours_is_an_error(web, corpus, loaded):
    web.faults, web.retry_after = [503], "7200"
    with pytest.raises(sl.DataError, match="asks for a wait of 7,200 s"):
        loaded(corpus, on_error="skip")


@pytest.mark.parametrize("source", ["f/", "f", "f/*/*.txt"])
def test_index_pages_are_listed_with_a_token(web, photos, loaded, source):
    files = sl.Files(f"{web.url}/{source}?token=a%2Fb")
    assert loaded(files)["data"] == [b"cat/1.txt", b"dog/2.txt"]
    assert web.served[0][0].endswith(".txt?token=a%2Fb")


def test_a_forbidden_folder_is_not_taken_for_an_empty_one(web, photos, loaded):
    web.index_pages = False
    with pytest.raises(sl.DataError, match="cannot be listed.*403"):
        loaded(sl.Files(photos))


def test_files_that_were_added_after_indexing_are_loaded(web, photos, monkeypatch, loaded):
    def paths():
        return loaded(sl.Files(photos))["path"]

    main(["index", "--files", str(web.root / "f")])
    (web.root / "f/dog/3.txt").write_text("new")
    assert paths() == ["cat/1.txt", "dog/2.txt", "dog/3.txt"]
    with monkeypatch.context() as patch:
        patch.setenv("SHARDLOADER_TRUST_LISTING", "1")
        assert paths() == ["cat/1.txt", "dog/2.txt"]
    web.index_pages = False
    assert paths() == ["cat/1.txt", "dog/2.txt"]
    web.index_pages = True
    (web.root / "f/cat/1.txt").unlink()
    with pytest.raises(sl.DataError, match="'dog/3.txt'.*'cat/1.txt'.*shardloader index"):
        paths()
