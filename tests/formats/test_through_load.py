"""Every format, local and remote, as `sl.load` delivers it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.errors import DataError

ROWS = 3000
LENGTHS = np.arange(ROWS) % 50
OFFSETS = np.cumsum([0, *LENGTHS])
VALUES = np.arange(OFFSETS[-1])
TABLE = pa.table({"ids": pa.LargeListArray.from_arrays(OFFSETS, VALUES), "y": np.arange(ROWS)})
MEMBERS = {"ids.values": VALUES, "ids.offsets": OFFSETS, "y": np.arange(ROWS)}


def save_arrow(path, codec=None):
    options = pa.ipc.IpcWriteOptions(compression=codec)
    with pa.ipc.new_stream(str(path), TABLE.schema, options=options) as writer:
        writer.write_table(TABLE, max_chunksize=1000)


SAVERS = {
    "stored.npz": lambda path: np.savez(path, **MEMBERS),
    "deflated.npz": lambda path: np.savez_compressed(path, **MEMBERS),
    "groups.parquet": lambda path: pq.write_table(TABLE, path, row_group_size=700),
    "mapped.arrow": save_arrow,
    "zstd.arrow": lambda path: save_arrow(path, "zstd"),
}


def delivered(source, **settings):
    """The `y` of each row in the order of delivery, once its `ids` are checked."""
    order = []
    with sl.load(source, sl.Buckets(64), shuffle=True, **settings) as loader:
        for batch in loader:
            for ids, length, y in zip(batch["ids"], batch["ids_length"], batch["y"], strict=True):
                assert ids[:length].tolist() == list(range(OFFSETS[y], OFFSETS[y + 1]))
            order += batch["y"].tolist()
    return order


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("window", [None, 450])
def test_each_format_gives_every_row_once(tmp_path, name, window):
    SAVERS[name](tmp_path / name)
    assert sorted(delivered(tmp_path, workers=0, window=window)) == list(range(ROWS))


def test_mixed_formats_give_one_stream_from_a_folder_or_a_failing_server(web, monkeypatch):
    for name, save in SAVERS.items():
        save(web.root / name)
    local = delivered(web.root, workers=0)
    assert sorted(local) == sorted(list(range(ROWS)) * len(SAVERS))
    assert delivered(web.root, workers=(1, 1)) == local
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", "1M")
    web.faults = ["drop", None, "drop"]
    assert delivered(web.url, workers=(2, 1)) == local


def test_a_damaged_shard_is_named_or_skipped(tmp_path):
    with sl.ShardWriter(tmp_path, shard_rows=1000) as writer:
        writer.write_batch({"ids": TABLE["ids"].to_pylist(), "y": np.arange(ROWS)})
    shard = tmp_path / "shard-00001.npz"
    shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(DataError, match=r"shard-00001\.npz: .*cut short"):
        delivered(tmp_path, workers=0)
    rest = delivered(tmp_path, workers=0, on_error="skip")
    assert sorted(rest) == [*range(1000), *range(2000, 3000)]


@pytest.mark.filterwarnings("ignore:.*align")
def test_public_files_load_or_are_refused_by_name(public_data):
    loaded = 0
    for path in sorted([*public_data.glob("npy/*"), *public_data.glob("parquet/*")]):
        try:
            with sl.load(path, 100, workers=0, allow_pickle=True, index=True) as loader:
                index = [row for batch in loader for row in batch["_index"].tolist()]
        except DataError as error:
            assert path.name in str(error)
        else:
            assert index == list(range(len(index)))
            loaded += 1
    assert loaded >= 25
