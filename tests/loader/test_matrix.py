"""`sl.Field([names])`: scalar columns side by side."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl

AGE, INCOME = np.arange(300, dtype=np.int16), np.arange(300, dtype=np.float32) / 4


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    columns = {
        "age": AGE,
        "income": INCOME,
        "score": [None if n % 3 else n for n in range(300)],
        "name": list(map(str, range(300))),
        "ids": [[n] * (n % 4) for n in range(300)],
    }
    pq.write_table(pa.table(columns)[:200], folder / "a.parquet", row_group_size=70)
    pq.write_table(pa.table(columns)[200:], folder / "b.parquet")
    return folder


@pytest.mark.parametrize("workers", [0, "auto", "processes"])
def test_columns_come_in_the_order_given_beside_other_fields(table, workers):
    fields = {"x": sl.Field(["income", "age"]), "age": "age", "ids": "ids"}
    with sl.load(table, sl.Buckets(32), fields=fields, shuffle=True, workers=workers) as loader:
        batches = list(pickle.loads(pickle.dumps(loader)))
    x, age = (np.concatenate([batch[name] for batch in batches]) for name in ("x", "age"))
    assert (x.dtype, age.dtype, sorted(age)) == (np.float32, np.int16, list(range(300)))
    assert np.array_equal(x, np.stack([INCOME[age], age], axis=1))
    assert all(batch["x"].flags.c_contiguous for batch in batches)


def test_a_matrix_is_cast_filled_padded_and_given_to_a_transform(table):
    fields = {"x": sl.Field(("score", "age"), dtype="float32", fill=-1, pad=9)}
    *_, last = sl.load(table, sl.Rows(296, "pad"), fields=fields)
    assert last["x"][:5].tolist() == [[-1, 296], [297, 297], [-1, 298], [-1, 299], [9, 9]]
    doubled = sl.load(table, 2, fields=fields, transform=lambda row: {"x": 2 * row["x"]}, workers=0)
    assert next(iter(doubled))["x"].tolist() == [[0, 0], [-2, 2]]


def test_a_list_of_one_name_gives_one_column(table):
    assert next(iter(sl.load(table, 4, fields={"x": sl.Field(["age"])})))["x"].shape == (4, 1)


def test_a_value_that_is_lost_names_its_file_and_column(table):
    with pytest.raises(sl.DataError, match=r"b\.parquet.* field 'age' holds 256"):
        list(sl.load(table, 4, fields={"x": sl.Field(["age", "age"], dtype="uint8")}))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "a string, or a list"),
        ({"age", "income"}, "a string, or a list"),
        (["age", 3], "a string, or a list"),
        (["age", "weight"], "no field 'weight'"),
        (["age", "name"], "'name' is text"),
        (["age", "ids"], r"'ids' is int64\[\*\]"),
    ],
)
def test_anything_but_stored_scalars_is_refused_at_once(table, names, cause):
    with pytest.raises(sl.ConfigError, match=cause):
        sl.load(table, 4, fields={"x": sl.Field(names)})
