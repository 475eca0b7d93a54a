"""Files that pandas, polars, DuckDB, datasets and Ray Data write by default load as they are."""

import datetime
import io
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras

ROWS = {
    "n": [1, 2, 3],
    "score": [0.5, 1.5, -2.0],
    "ok": [True, False, True],
    "text": ["a", "", "日本"],
    "ids": [[1, 2], [], [3]],
    "words": [["a"], [], ["b", "c"]],
    "frames": [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]]],
    "price": [Decimal("1.10"), Decimal("2.25"), Decimal("-3.00")],
    "day": [datetime.date(2020, 1, n) for n in (1, 2, 3)],
    "kind": ["cat", "cat", "dog"],
}


@pytest.fixture
def check(loaded, caplog):
    def check(source, **others):
        assert loaded(source) == ROWS | others
        casts = dict.fromkeys(["price", "frames"], sl.Field(dtype="float64"))
        assert loaded(source, fields=casts) == {"price": [1.1, 2.25, -3], "frames": ROWS["frames"]}
        assert not [record for record in caplog.records if record.name == "shardloader"]

    return check


def test_pandas(tmp_path, check, loaded):
    import pandas as pd

    frame = pd.DataFrame(ROWS).astype({"kind": "category", "n": "Int64"})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.feather")
    frame.to_parquet(tmp_path / "partitioned", partition_cols=["kind"])
    (tmp_path / "rows").mkdir()
    for number in range(3):  # The second has only empty lists, and the last stores its index.
        rows = frame.iloc[[number]]
        rows = rows.set_axis(["z"]) if number == 2 else rows
        rows.to_parquet(tmp_path / f"rows/{number}.parquet")
    for name in ("a.parquet", "a.feather", "partitioned", "rows"):
        check(tmp_path / name)
    for number, csv in enumerate(["n,note\n1,\n", "n,note\n2,fine\n"]):
        pd.read_csv(io.StringIO(csv)).to_feather(tmp_path / f"csv{number}.feather")
    assert loaded(tmp_path / "csv*", fields={"note": sl.Field(fill="")}) == {"note": ["", "fine"]}


def test_polars(tmp_path, check, loaded):
    import polars as pl

    frame = pl.DataFrame(ROWS).cast({"kind": pl.Categorical, "text": pl.Enum(ROWS["text"])})
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ipc(tmp_path / "a.arrow")
    frame.write_ipc_stream(tmp_path / "a.arrows")
    frame.write_parquet(tmp_path / "partitioned", partition_by="kind")
    for name in ("a.parquet", "a.arrow", "a.arrows", "partitioned"):
        check(tmp_path / name)
    tags = pl.Series([["a"], ["b", "a"]], dtype=pl.List(pl.Categorical))
    pl.DataFrame({"x": [None] * 2, "ids": [[]] * 2, "tags": tags}).write_parquet(tmp_path / "0.pq")
    pl.DataFrame({"x": [1, 2], "ids": [[1], [2]], "tags": tags}).write_ipc(tmp_path / "1.ipc")
    rows = loaded(tmp_path / "[01].*", fields={"x": sl.Field(fill=0), "ids": "ids", "tags": "tags"})
    assert rows == {"x": [0, 0, 1, 2], "ids": [[], [], [1], [2]], "tags": tags.to_list() * 2}


def test_duckdb(tmp_path, check, loaded):
    import duckdb

    settings = {"autoinstall_known_extensions": False, "threads": 1}
    with duckdb.connect(config=settings) as database:
        database.register("rows", pa.table(ROWS))
        database.sql(f"COPY rows TO '{tmp_path}/a.parquet'")
        database.sql(f"COPY rows TO '{tmp_path}/partitioned' (FORMAT parquet, PARTITION_BY kind)")
        for number, value in enumerate(["NULL", "'a'"]):
            query = f"SELECT {value} AS x, '[1]'::JSON AS j, 1.5 AS d FROM range(5000)"
            database.sql(f"COPY ({query}) TO '{tmp_path}/{number}.pq' (FORMAT parquet)")
    check(tmp_path / "a.parquet")
    check(tmp_path / "partitioned")
    rows = loaded(
        tmp_path / "*.pq", fields={"x": sl.Field(fill=""), "j": "j", "d": sl.Field(dtype="f4")}
    )
    assert rows == {"x": [""] * 5000 + ["a"] * 5000, "j": ["[1]"] * 10_000, "d": [1.5] * 10_000}


def test_datasets(tmp_path, check, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    import datasets

    images = [b"first", b"second", b"third"]
    rows = datasets.Dataset.from_dict(
        ROWS | {"image": [{"bytes": b, "path": None} for b in images]}
    )
    rows = rows.cast_column("image", datasets.Image(decode=False))
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").filter(lambda row: row["ok"])
    assert list(tmp_path.glob("saved/cache-*.arrow"))
    for name in ("a.parquet", "saved", "saved/*.arrow"):
        check(tmp_path / name, **{"image.bytes": images, "image.path": [""] * 3})


# Ray Data's own conversion of rows to a block, which is what it writes. It needs no cluster.
RAY = """
import json, sys
import numpy as np, pyarrow.parquet as pq
from ray.data.block import BlockAccessor
import shardloader as sl

batch = {
    "image": np.arange(24, dtype="uint8").reshape(2, 3, 4),
    "mask": np.eye(2, dtype=bool)[:, None],
    "crop": [np.ones((1, 2), "float32"), np.zeros((2, 1), "float32")],
}
pq.write_table(BlockAccessor.batch_to_block(batch), sys.argv[1])
(batch,) = sl.load(sys.argv[1], 2, workers=0)
print(json.dumps({name: array.tolist() for name, array in batch.items()}))
"""


def test_ray_data_whether_or_not_it_is_imported(tmp_path, run_script):
    beside_ray = json.loads(run_script(RAY, tmp_path / "a.parquet"))
    with sl.load(tmp_path / "a.parquet", 2, workers=(1, 1)) as loader:
        (batch,) = loader
    assert {name: array.tolist() for name, array in batch.items()} == beside_ray
    assert beside_ray["image"] == np.arange(24).reshape(2, 3, 4).tolist()
    assert beside_ray["mask"] == [[[True, False]], [[False, True]]]
    assert beside_ray["crop.data"] == [[1, 1], [0, 0]]
    assert beside_ray["crop.shape"] == [[1, 2], [2, 1]]
