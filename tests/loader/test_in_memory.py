"""Arrays, lists, tables and datasets as sources."""

import importlib
import pickle

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.feather
import pytest

import shardloader as sl

ROWS = 40
DATA = {
    "label": np.arange(ROWS),
    "score": [n / 4 for n in range(ROWS)],
    "ids": [list(range(n % 5)) for n in range(ROWS)],
    "text": [f"é{n}" for n in range(ROWS)],
}


def typed(loader):
    return [
        {k: (v.dtype, v.tolist()) if isinstance(v, np.ndarray) else v for k, v in batch.items()}
        for batch in loader
    ]


def as_pandas():
    return importlib.import_module("pandas").DataFrame(DATA)


def as_polars():
    return importlib.import_module("polars").DataFrame(DATA)


def as_hugging_face():
    return importlib.import_module("datasets").Dataset.from_dict(DATA)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DATA,
        lambda: {**DATA, "text": np.array(DATA["text"]), "score": pa.array(DATA["score"])},
        lambda: pa.table(DATA),
        lambda: pa.table(DATA).to_reader(7),
        *(
            pytest.param(f, marks=pytest.mark.extras)
            for f in (as_pandas, as_polars, as_hugging_face)
        ),
    ],
)
def test_data_in_memory_gives_what_a_file_of_it_does(make, tmp_path):
    pyarrow.feather.write_feather(pa.table(DATA), tmp_path / "a.arrow", "uncompressed")
    options = {"shuffle": True, "index": True}
    loader = sl.load(make(), sl.Buckets(4), **options)
    copy = pickle.loads(pickle.dumps(loader))
    assert typed(loader) == typed(copy) == typed(sl.load(tmp_path, sl.Buckets(4), **options))


def test_an_array_is_the_field_data_and_is_used_where_it_lies():
    array = np.zeros((6, 2), np.float32)
    loader = sl.load(array, 6, workers=0)
    list(loader)
    array += 1
    assert typed(loader) == [{"data": (np.float32, [[1, 1]] * 6)}]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (np.arange(4, dtype=">i4")[::-1], {"data": [3, 2, 1, 0]}),
        (np.arange(4).reshape(2, 2).T, {"data": [[0, 2], [1, 3]]}),
        (np.array([(1, 0.5)], [("a", "i4"), ("b", "f4")]), {"a": [1], "b": [0.5]}),
        ({"a": [1, 2.5], "b": {"c": range(2)}}, {"a": [1, 2.5], "b.c": [0, 1]}),
        ({"a": [{"x": 1}, {"x": 2}], "b": [1j, None]}, {"a.x": [1, 2], "b": [1j, None]}),
    ],
)
def test_arrays_and_lists_of_any_layout_load(data, expected, plain):
    assert plain(sl.load(data, 9)) == [expected]


@pytest.mark.parametrize("values", [[1, None], np.ma.array([1, 2], mask=[0, 1])])
def test_a_missing_value_is_an_error_or_is_filled(values, plain):
    with pytest.raises(sl.DataError, match="the dict: field 'a' has a null in row 1"):
        list(sl.load({"a": values}, 2))
    assert plain(sl.load({"a": values}, 2, fields={"a": sl.Field(fill=7)})) == [{"a": [1, 7]}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "'a' has 1, 'b' has 2"),
        ({"a": [1], "b": "b.npy"}, "field 'b' must be an array or a list"),
        ({"a": np.zeros(0)}, "nothing is left to load"),
        ((np.ones(3), np.ones(3)), "name fields as in"),
        ((n for n in range(9)), "sl.pipes"),
    ],
)
def test_data_that_is_no_table_is_refused(data, message):
    with pytest.raises(sl.ShardloaderError, match=message):
        sl.load(data, 2)


def test_strings_still_name_files(corpus, column):
    paths = [str(corpus / "s0.npz"), str(corpus / "s2.npz")]
    for source in (np.array(paths), iter(paths), dict.fromkeys(paths).keys()):
        assert column(sl.load(source, 50)) == list(range(127))


def test_a_checkpoint_refuses_rows_in_another_order():
    state = sl.load(np.arange(100), 4).state_dict()
    with pytest.raises(sl.CheckpointError, match="other data"):
        sl.load(np.arange(100)[::-1], 4).load_state_dict(state)


@pytest.mark.extras
def test_processes_share_one_copy(workers):
    data = np.ones((3000, 8 << 10), np.float32)
    loader = sl.load(
        data, 4, shuffle=True, workers=(1, 2), batch_transform=lambda b: b["data"].sum()
    )
    assert sum(loader) == data.size
    private = [sum(m.anonymous for m in psutil.Process(w.pid).memory_maps()) for w in workers()]
    assert len(private) == 3
    assert max(private) < data.nbytes / 2


@pytest.mark.extras
def test_a_dataframe_keeps_a_named_index_and_its_odd_columns(plain):
    pd = importlib.import_module("pandas")
    frame = pd.DataFrame({0: [1, 2], "kind": pd.Categorical(["a", "b"]), "odd": [1, "x"]})
    frame.index = pd.Index([7, 9], name="id")
    expected = {"id": [7, 9], "0": [1, 2], "kind": ["a", "b"], "odd": [1, "x"]}
    assert plain(sl.load(frame, 2)) == [expected]
    assert plain(sl.load(frame[0], 2)) == [{"data": [1, 2]}]


@pytest.mark.extras
def test_a_hugging_face_dataset_is_read_as_it_shows_itself(column, tmp_path):
    datasets = importlib.import_module("datasets")
    as_hugging_face().save_to_disk(tmp_path, num_shards=3)
    shown = datasets.load_from_disk(tmp_path).filter(lambda row: row["label"] % 3).shuffle(seed=1)
    shown = shown.select(range(2, 20)).with_format("torch", columns=["label", "ids"])
    batches = list(sl.load(shown, 5))
    assert column(batches) == [int(row["label"]) for row in shown]
    assert set(batches[0]) == {"label", "ids", "ids_length"}
    doubled = shown.with_transform(lambda rows: {"label": [2 * n for n in rows["label"]]})
    assert column(sl.load(doubled, 5, workers=0)) == [2 * n for n in column(batches)]
    with pytest.raises(sl.ConfigError, match="pass one of them"):
        sl.load(datasets.DatasetDict(train=shown), 5)
    with pytest.raises(sl.ConfigError, match=r"sl\.pipes"):
        sl.load(shown.with_format(None).to_iterable_dataset(), 5)


def test_a_set_is_no_column_since_its_order_differs_between_ranks():
    with pytest.raises(sl.ConfigError, match="field 'word' must be an array or a list"):
        sl.load({"n": [1, 2], "word": {"a", "b"}}, 2)
