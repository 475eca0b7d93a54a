"""Against a real S3 server on loopback."""

import io
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.columns.column import DenseColumn
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe, read
from shardloader.formats.storage.listing import list_shards
from shardloader.formats.write.parquet import write_parquet
from shardloader.formats.write.writer import ShardWriter

pytestmark = pytest.mark.extras


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        import boto3
        import s3fs
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        s3fs.S3FileSystem.clear_instance_cache()
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="corpus")
        yield client
        client.close()
        s3fs.S3FileSystem.clear_instance_cache()
        server.stop()


def upload(s3, folder, prefix):
    for path in filter(Path.is_file, folder.rglob("*")):
        key = f"{prefix}/{path.relative_to(folder)}"
        s3.put_object(Bucket="corpus", Key=key, Body=path.read_bytes())


@pytest.mark.parametrize("indexed", [False, True])
def test_files_and_tars_give_the_rows_of_local_ones(s3, tmp_path, loaded, downloads, indexed):
    photos, tars = tmp_path / "photos", tmp_path / "tars"
    tars.mkdir()
    for label in range(2):
        (photos / f"c [{label}]").mkdir(parents=True)
        for number in range(6):
            (photos / f"c [{label}]/é {number}.jpg").write_bytes(bytes([label, number]))
        with tarfile.open(tars / f"s-{label}.tar", "w") as archive:
            archive.add(photos / f"c [{label}]", str(label))
    assert not indexed or main(["index", str(photos), str(tars)]) == 0
    url = f"s3://corpus/indexed-{indexed}"
    for folder in (photos, tars):
        upload(s3, folder, f"indexed-{indexed}/{folder.name}")
        assert not indexed or main(["verify", f"{url}/{folder.name}"]) == 0
    expected = loaded(sl.Files(photos, label="folder"), 8, shuffle=True)
    listed = [f"{url}/photos/{path}" for path in sorted(expected["path"])]
    for source in (f"{url}/photos", f"{url}/photos/*/*.JPG", listed):
        assert loaded(sl.Files(source, label="folder"), 8, shuffle=True) == expected
    for source in (f"{url}/tars", f"{url}/tars/s-{{0..1}}.tar"):
        assert loaded(source, shuffle=True) == loaded(tars, shuffle=True)


def test_a_listing_of_over_a_thousand_keys_is_whole_and_in_order(s3, rows_of):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    store = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]  # so many uploads over HTTP would take long
    for i in range(1100):
        np.save(file := io.BytesIO(), [i])
        store.put_object("corpus", f"many [v1], é/s{i}.npy", file.getvalue())
    for source in ("", "/", "/*.npy"):
        shards = list_shards(f"s3://corpus/many [v1], é{source}")
        assert [shard.name for shard in shards] == [f"s{i}.npy" for i in range(1100)]
    assert rows_of(shards[-1].path) == {"data": [1099]}
    assert list_shards(shards[7].path) == [shards[7]]


def test_shards_are_checked_against_the_manifest(s3, tmp_path, downloads):
    with ShardWriter(tmp_path / "c", shard_rows=2) as writer:
        writer.write_batch({"x": np.arange(6)})
    upload(s3, tmp_path / "c", "checked")
    other = (tmp_path / "c" / "shard-00000.npz").read_bytes()
    s3.put_object(Bucket="corpus", Key="checked/shard-00001.npz", Body=other)
    s3.delete_object(Bucket="corpus", Key="checked/shard-00002.npz")
    good, wrong, gone = list_shards("s3://corpus/checked")
    assert list(read(good.path, 0, 2, ReadOptions(), good.info)["x"]) == [0, 1]
    for shard, message in ((wrong, "checksum is not the manifest's"), (gone, "missing")):
        with pytest.raises(DataError, match=f"^{shard.path}: .*{message}"):
            read(shard.path, 0, 2, ReadOptions(), shard.info)
    assert len(downloads()) == 1


def test_a_large_file_is_described_without_a_download(s3, tmp_path, downloads):
    values = np.random.default_rng(0).random(300_000)
    (tmp_path / "c").mkdir()
    written = write_parquet(tmp_path / "c" / "a.parquet", {"x": DenseColumn(values)})
    upload(s3, tmp_path / "c", "large")
    info = describe("s3://corpus/large/a.parquet", ReadOptions())
    assert (info.blocks, info.data_bytes, downloads()) == (written.blocks, written.data_bytes, [])
    column = read("s3://corpus/large/a.parquet", 0, info.rows, ReadOptions(), info)["x"]
    np.testing.assert_array_equal(np.concatenate(column.buffers()), values)


@pytest.mark.parametrize("url", ["s3://corpus/none", "s3://corpus/none/*.npz", "s3://nobucket/a"])
def test_no_match_is_an_error(s3, url):
    with pytest.raises(ConfigError, match="no such file|no files match"):
        list_shards(url)


def test_workers_give_the_same_batches_as_from_a_local_folder(s3, tmp_path, downloads):
    with ShardWriter(tmp_path / "c", shard_rows=40) as writer:
        writer.write_batch({"ids": [[i] * (i % 7) for i in range(200)]})
    upload(s3, tmp_path / "c", "loaded")

    def batches(source, workers):
        with sl.load(source, sl.Buckets(16), shuffle=True, workers=workers) as loader:
            return [batch["ids"].tolist() for batch in loader]

    assert batches("s3://corpus/loaded", (2, 1)) == batches(tmp_path / "c", 0)
    assert len(downloads()) == 5


def test_prep_takes_a_prefix_or_a_glob_and_names_a_missing_bucket(s3, tmp_path, downloads):
    for n in range(2):
        s3.put_object(Bucket="corpus", Key=f"raw/part-{n}.txt", Body=b"a\nb\n")
    for n, source in enumerate(["raw", "raw/", "raw/*.txt"]):
        assert sl.prepare(f"s3://corpus/{source}", tmp_path / f"out{n}").rows == 4
    with pytest.raises(ConfigError, match="no such file"):
        sl.prepare("s3://no-bucket/raw/", tmp_path / "none")
