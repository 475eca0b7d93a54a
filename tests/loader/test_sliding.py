"""`Sliding`, against a model that takes each span item by item."""

import pickle
from decimal import Decimal
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.columns import sliding
from shardloader.errors import CheckpointError, ConfigError, DataError

FORECAST = {"past": ("y", range(-3, 0)), "future": ("y", range(2))}


def table_of(lengths):
    """Stored row n has the value 10 n."""
    series = np.repeat(np.arange(len(lengths)), lengths)
    y = 10 * np.arange(len(series))
    return {"y": y, "z": y + 1, "station": np.char.add("s", series.astype(str))}


def model(lengths, spans, stride=1, edge="drop"):
    rows, begin, every = [], 0, [0, *(n for _, own in spans.values() for n in own)]
    for series, length in enumerate(lengths):
        first, stop = (0, length) if edge == "repeat" else (-min(every), length - max(every))
        for position in range(first, stop, stride):
            row = {"_series": series, "_position": position, "_index": len(rows)}
            row |= {"z": 10 * (begin + position) + 1, "station": f"s{series}"}
            for name, (_, offsets) in spans.items():
                row[name] = [10 * (begin + min(max(position + n, 0), length - 1)) for n in offsets]
                if edge == "repeat":
                    row[f"{name}_valid"] = [0 <= position + n < length for n in offsets]
            rows.append(row)
        begin += length
    return rows


def rows_of(batches):
    return [
        dict(zip(batch, values, strict=True))
        for batch in batches
        for values in zip(*(np.asarray(own).tolist() for own in batch.values()), strict=True)
    ]


def in_order(batches):
    return sorted(rows_of(batches), key=lambda row: row["_index"])


def stored(folder, kind, data, cuts):
    if kind == "memory":
        return data
    for number, (start, stop) in enumerate(pairwise([0, *cuts, len(data["y"])])):
        own, path = (
            {name: values[start:stop] for name, values in data.items()},
            folder / str(number),
        )
        if kind == "npz":
            np.savez(path, **own)
        elif kind == "parquet":
            pq.write_table(pa.table(own), f"{path}.parquet", row_group_size=3)
        else:
            with pa.ipc.new_file(f"{path}.arrow", pa.table(own).schema) as writer:
                writer.write_table(pa.table(own), 4)
    return folder


ranges = st.builds(lambda a, n: range(a, a + n), st.integers(-6, 3), st.integers(1, 7))
offsets = ranges | st.lists(st.integers(-5, 5), min_size=1, max_size=3)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 25), min_size=1, max_size=4),
    spans=st.dictionaries(st.sampled_from("ab"), st.tuples(st.just("y"), offsets), min_size=1),
    stride=st.integers(1, 4),
    edge=st.sampled_from(["drop", "repeat"]),
    kind=st.sampled_from(["memory", "npz", "parquet", "arrow", "ragged"]),
    cuts=st.lists(st.floats(0, 1), max_size=3),
    views=st.booleans(),
    options=st.sampled_from([{}, {"shuffle": True, "window": 9}, {"memory_budget": 3000}]),
    copies=st.booleans(),
)
def test_rows_are_those_of_the_model(
    tmp_path_factory, lengths, spans, stride, edge, kind, cuts, views, options, copies
):
    data, expected = table_of(lengths), model(lengths, spans, stride, edge)
    if kind == "ragged":
        source = {name: np.split(data[name], np.cumsum(lengths)[:-1]) for name in "yz"}
        source["station"] = [f"s{n}" for n in range(len(lengths))]
    else:
        cuts = sorted(int(cut * sum(lengths)) for cut in cuts)
        source = stored(tmp_path_factory.mktemp("series"), kind, data, cuts)
    group = None if kind == "ragged" else "station"
    source = sl.Sliding(source, spans, stride=stride, edge=edge, group=group)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliding, "_LEAST_VIEW_BYTES", 0 if views else 1 << 20)
        patch.setattr("shardloader.loader.span_reader._MOST_COPIED", -1 if copies else 1 << 30)
        if not expected:
            with pytest.raises(ConfigError, match=f"the longest series has {max(lengths)}"):
                sl.load(source, 4)
            return
        loader = sl.load(source, 4, index=True, workers=0, **options)
        assert in_order(loader) == expected
    assert loader.stats().short_series == len(lengths) - len({row["_series"] for row in expected})


def test_without_a_group_each_file_is_a_series(tmp_path):
    folder = stored(tmp_path, "npz", table_of([7, 2, 6]), [7, 9])
    assert rows_of(sl.load(sl.Sliding(folder, FORECAST), 4, index=True)) == model(
        [7, 2, 6], FORECAST
    )
    assert list(next(iter(sl.load(sl.Sliding(folder, FORECAST), 4)))) == [*FORECAST, "z", "station"]
    named = sl.load(sl.Sliding(folder, FORECAST), 9, fields={"y": sl.Field(dtype="f4")}, index=True)
    (batch,) = named
    assert batch["y"].tolist() == [30, 40, 50, 120, 130] and batch["y"].dtype == "f4"
    assert batch["_series"].tolist() == [0, 0, 0, 2, 2]


def test_a_series_crosses_files_with_random_names_only_in_a_list(tmp_path):
    files = [tmp_path / f"part-0-{digit * 32}.npz" for digit in "b3"]
    for number, file in enumerate(files):
        np.savez(file, y=np.arange(2) + 2 * number, g=[7, 7])
    with pytest.raises(ConfigError, match="random names"):
        sl.load(sl.Sliding(tmp_path, 3, group="g"), 4)
    (batch,) = sl.load(sl.Sliding(files, 3, group="g"), 4)
    assert batch["y"].tolist() == [[0, 1, 2], [1, 2, 3]]


def series_in(folder, names):
    """One series, with a row in each file."""
    files = [folder / f"{name}.npz" for name in names]
    for number, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, y=[number], g=[7])
    return files


@pytest.mark.parametrize(
    "names",
    [
        ["t0.05", "t0.1", "t0.15"],
        ["t=-2/a", "t=-1/a", "t=0/a"],
        ["t_-2", "t_-1"],
        ["t-1", "t0"],
        ["t1e-05", "t1e-04"],
    ],
)
def test_a_series_never_crosses_files_against_their_numbers(tmp_path, names):
    files, spans = series_in(tmp_path, names), {"y": len(names)}
    with pytest.raises(ConfigError, match="is below .* as a list"):
        sl.load(sl.Sliding(tmp_path, spans, group="g"), 4)
    for source in files, {"y": files, "g": files}:
        (batch,) = sl.load(sl.Sliding(source, spans, group="g"), 4)
        assert batch["y"].tolist() == [list(range(len(names)))]


@pytest.mark.parametrize(
    "names",
    [
        [f"st=1/day=1/{'b' * 32}", f"st=1/day=2/{'3' * 32}"],
        ["part-9", "part-10"],
        ["2020.1.9", "2020.1.10", "2020.2.1"],
        ["2020-01-31", "2020-02-01"],
        ["t0.05", "t0.10", "t1.00"],
    ],
)
def test_a_series_crosses_files_whose_paths_tell_their_order(tmp_path, names):
    series_in(tmp_path, names)
    (batch,) = sl.load(sl.Sliding(tmp_path, {"y": len(names)}, group="g"), 4)
    assert batch["y"].tolist() == [list(range(len(names)))]


def test_a_partition_key_has_one_type_in_all_series(tmp_path):
    series_in(tmp_path, ["zip=007/a", "zip=7/a", "zip=01234/a"])
    rows = rows_of(sl.load(sl.Sliding(tmp_path, {"y": 1}, group="zip"), 4))
    assert {row["zip"]: row["y"] for row in rows} == {"007": [0], "7": [1], "01234": [2]}


def test_fields_may_leave_out_an_array_with_other_rows(tmp_path):
    np.savez(tmp_path / "a.npz", y=np.arange(3), episode_ends=[3])
    (batch,) = sl.load(sl.Sliding(tmp_path, {"y": 2}), 4, fields=["y"])
    assert batch["y"].tolist() == [[0, 1], [1, 2]]


def test_the_loaders_casts_and_allow_pickle_reach_the_stored_files(tmp_path):
    for number, dtype in enumerate(["f4", "f8"]):
        y = np.arange(2, dtype=dtype) + 2 * number
        np.savez(tmp_path / str(number), y=y, g=[0, 0], info=np.array([{}, {}]))
    fields = {"y": sl.Field(dtype="f4")}
    for spans in 3, {"y": 3}:
        (batch,) = sl.load(sl.Sliding(tmp_path, spans, group="g"), 4, fields=fields)
        assert batch["y"].tolist() == [[0, 1, 2], [1, 2, 3]]
    (batch,) = sl.load(sl.Sliding(tmp_path / "0.npz", 2), 4, allow_pickle=True)
    assert batch["info"] == [{}]
    prices = sl.Sliding(pa.table({"y": [Decimal("1.5"), Decimal("2.5")]}), {"y": 2})
    assert next(iter(sl.load(prices, 4, fields=fields)))["y"].tolist() == [[1.5, 2.5]]


def test_with_a_group_lists_of_one_length_are_vectors():
    data = pa.table({"state": [[n, -n] for n in range(5)], "episode": [0, 0, 0, 1, 1]})
    for spans in 2, {"state": 2}:
        (batch,) = sl.load(sl.Sliding(data, spans, group="episode"), 4)
        assert batch["state"].tolist() == [[[n, -n], [n + 1, -n - 1]] for n in (0, 1, 3)]


@pytest.mark.parametrize("mixing", [{"shuffle": True}, {"split": {"train": 0.5, "val": 0.5}}])
def test_rows_that_prep_has_mixed_are_no_series(tmp_path, mixing):
    np.savez(file := tmp_path / "in.npz", y=np.arange(12))
    sl.prepare(file, tmp_path / "out", **mixing)
    with pytest.raises(ConfigError, match="shuffled or split at random"):
        sl.load(sl.Sliding(tmp_path / "out" / ("train" if "split" in mixing else ""), 3), 4)


def test_spans_of_one_stored_field_have_one_fill():
    fields = {"past": sl.Field(fill=0), "future": sl.Field(fill=-1)}
    with pytest.raises(ConfigError, match="give both one fill"):
        sl.load(sl.Sliding({"y": np.arange(9)}, FORECAST), 4, fields=fields)


def test_a_number_spans_every_numeric_field_but_the_group():
    data = {"x": np.arange(12).reshape(6, 2), "id": np.repeat([7, 3], 3)}
    (batch,) = sl.load(sl.Sliding(data, 2, group="id"), 8)
    assert batch["id"].tolist() == [7, 7, 3, 3]
    assert np.array_equal(batch["x"], data["x"][[[0, 1], [1, 2], [3, 4], [4, 5]]])


def test_a_long_series_stays_mapped(tmp_path):
    np.save(path := tmp_path / "long.npy", np.arange(1_000_000, dtype="f4"))
    loader = sl.load(sl.Sliding(path, 4096), 8, shuffle=True, index=True, memory_budget=64 << 20)
    batch = next(iter(loader))
    assert np.array_equal(batch["data"], batch["_position"][:, None] + np.arange(4096))
    assert loader.stats().bytes_read < 40 << 20  # Its rows have 16 GB.


@pytest.fixture(scope="module")
def stations(tmp_path_factory):
    folder = stored(tmp_path_factory.mktemp("stations"), "npz", table_of([30] * 4), [20, 70])
    return sl.Sliding(folder, FORECAST, group="station")


EXPECTED = model([30] * 4, FORECAST)


def load(source, **options):
    return sl.load(source, 4, **{"shuffle": True, "index": True, "window": 32} | options)


@pytest.mark.parametrize("workers", ["auto", pytest.param((1, 1), marks=pytest.mark.extras)])
def test_ranks_share_the_rows(stations, workers):
    loaders = [load(stations, ranks=sl.Ranks(n, 2), workers=workers) for n in range(2)]
    assert in_order(batch for loader in loaders for batch in loader) == EXPECTED


@pytest.mark.parametrize("steps", [None, sl.Steps(2, total=9)])
def test_a_state_and_a_pickle_go_on(stations, steps):
    loader, resumed = load(stations, steps=steps), load(stations, steps=steps)
    batches = iter(loader)
    list(islice(batches, 4))
    resumed.load_state_dict(state := loader.state_dict())
    copy = pickle.loads(pickle.dumps(loader))
    assert rows_of(resumed) == rows_of(copy) == rows_of(batches) != []
    other = sl.Sliding(stations.source, {**FORECAST, "past": ("y", [-3, -1, -2])}, group="station")
    with pytest.raises(CheckpointError):
        load(other, steps=steps).load_state_dict(state)


def test_selections_and_mixes_go_by_position_and_series(stations):
    early = sl.Select(stations, lambda c: c["_position"] < 10)
    assert in_order(load(early)) == [row for row in EXPECTED if row["_position"] < 10]
    last = sl.Weighted(stations, lambda c: c["_series"] == 3, rows=52)
    assert in_order(load(last)) == [row for row in EXPECTED[-26:] for _ in range(2)]
    mixed = rows_of(load(sl.Mix([(early, 1), (stations, 1)], rows=40)))
    assert len(mixed) == 40
    assert all({**row, "_index": row["_index"] % len(EXPECTED)} in EXPECTED for row in mixed)


@pytest.mark.parametrize("group", ["_series", "station"])
def test_a_split_keeps_each_series_whole(stations, group):
    parts = sl.split(stations, {"a": 0.5, "b": 0.5}, group=group)
    a, b = ({row["_series"] for row in rows_of(load(part))} for part in parts.values())
    assert sorted([*a, *b]) == [0, 1, 2, 3]
    for parting in None, "z":
        with pytest.raises(ConfigError, match='group="_series"'):
            sl.split(stations, {"a": 0.5, "b": 0.5}, group=parting)


def test_a_null_costs_the_rows_whose_spans_reach_it():
    y = pa.array(np.arange(12), mask=np.arange(12) == 5)
    source = sl.Sliding(pa.table({"y": y}), {"y": range(-1, 2)})
    with pytest.raises(DataError, match="null in row 5"):
        list(sl.load(source, 4))
    loader = sl.load(source, 4, on_error="skip")
    kept = [[n - 1, n, n + 1] for n in (1, 2, 3, 7, 8, 9, 10)]
    assert [row["y"] for row in rows_of(loader)] == kept and loader.stats().skipped_rows == 3
    around = sl.Select(source, lambda c: abs(c["_position"] - 5) > 1)
    assert [row["y"] for row in rows_of(sl.load(around, 4))] == kept
    (filled,) = sl.load(source, 16, fields={"y": sl.Field(fill=-1)})
    assert filled["y"][4].tolist() == [4, -1, 6]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_null_that_no_row_reads_does_no_harm(shuffle):
    def labels(source, **settings):
        return [row["label"] for row in in_order(sl.load(source, 9, **options, **settings))]

    options, spans = {"shuffle": shuffle, "index": True}, {"y": range(-2, 1)}
    table = pa.table({"y": [0.0, 1, 2, 3, 4, 5], "label": [None, None, 1.0, None, None, 0]})
    assert labels(sl.Sliding(table, spans, stride=3)) == [1, 0]
    assert labels(sl.Select(sl.Sliding(table, spans), lambda c: c["label"] >= 0)) == [1, 0]
    assert labels(sl.Sliding(table, spans), on_error="skip") == [1, 0]
    assert labels(sl.Sliding(table, {"label": [-3, 0]}), on_error="skip") == [[1, 0]]
    with pytest.raises(DataError, match="'label' has a null in row 3"):
        labels(sl.Sliding(table, spans))


@pytest.mark.parametrize(
    ("data", "spans", "group", "message"),
    [
        ({"y": [1, 2, 3], "g": [0, 1, 0]}, 1, "g", "row 2: the rows whose 'g' is 0 are not adj"),
        ({"y": [1, 2], "g": [0, np.nan]}, 1, "g", "row 1: 'g' has no value"),
        ({"y": [1, 2]}, {"x": range(2)}, None, "there is no field 'x'"),
        ({"y": ["a", "b"]}, {"y": range(2)}, None, "y is text"),
        ({"y": [[1], [1, 2]], "g": [0, 1]}, 1, "g", "lists of 1 and of 2 items"),
        ({"y": [[1], [1, 2]], "z": [[1, 2], [1]]}, 1, None, "'z' has 2 items where 1"),
        ({"y": [1]}, {"y": []}, None, "from 1 to"),
        ({"y": [1]}, {"y": range(1 << 70)}, None, "from 1 to"),
        ({"y": [1]}, {"y": [0.5]}, None, "an offset in the span of 'y'"),
        (sl.Select({"y": np.arange(3)}, [0, 1]), 1, None, "select or mix its own rows"),
    ],
)
def test_bad_input_is_refused_with_its_cause(data, spans, group, message):
    if isinstance(data, dict):
        data = pa.table(data)
    with pytest.raises((ConfigError, DataError), match=message):
        list(sl.load(sl.Sliding(data, spans, group=group), 2))
