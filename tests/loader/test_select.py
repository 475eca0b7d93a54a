"""Select, Weighted, split, and `by` a number."""

import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.plan.splits import assign

ALL = np.arange(500)
RECIPES = [7, sl.Buckets(5), sl.Budget(60), sl.Packed(30, 2), sl.Concat(16, 2)]


def labels(source, batches=16, **options):
    loader = sl.load(source, batches, fields=["label"], workers=0, **options)
    return [label for batch in loader for label in batch["label"].tolist()]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (slice(100, 400, 7), ALL[100:400:7]),
        (slice(None, None, -3), ALL[::-3][::-1]),
        ([499, 3, -2, 130], [3, 130, 498, 499]),
        ({8, 4}, [4, 8]),
        (ALL % 3 == 0, ALL[::3]),
        (lambda c: (c["label"] > 99) & (c["ids_length"] < 2), ALL[(ALL > 99) & (ALL * 7 % 23 < 2)]),
    ],
)
def test_select_gives_the_chosen_rows_in_order(corpus, where, expected):
    assert labels(sl.Select(corpus, where), window=32) == list(expected)


def test_a_select_of_a_select_counts_the_rows_of_the_inner_one(corpus, column):
    twice = sl.Select(sl.Select(corpus, slice(1, None, 2)), [0, 10, -1])
    batches = list(sl.load(twice, 2, index=True))
    assert column(batches) == column(batches, "_index") == [1, 21, 499]


@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
@pytest.mark.parametrize("kind", ["select", "weighted", "mix"])
def test_ranks_take_equal_steps_and_together_the_planned_rows(corpus, column, recipe, kind):
    chosen = sl.Select(corpus, lambda c: (c["label"] % 3 > 0) & (c["ids_length"] > 0))
    weighted = sl.Weighted(chosen, lambda c: 1.0 + c["label"] % 5, rows=700)
    source = {"select": chosen, "weighted": weighted, "mix": sl.Mix([(chosen, 1), (weighted, 2)])}
    options = {"shuffle": True, "window": 90, "index": True, "workers": 0}
    for epoch in (0, 3):
        ranks = [sl.Ranks(rank, 3) for rank in range(3)]
        whole, *parts = (sl.load(source[kind], recipe, ranks=r, **options) for r in [None, *ranks])
        for loader in (whole, *parts):
            loader.set_epoch(epoch)
        counted, batches = len(whole), list(whole)
        assert counted == len(batches)
        rows = Counter(index for index in column(batches, "_index") if index >= 0)
        assert all(row % 500 % 3 for row in rows)
        each = [list(part) for part in parts]
        assert {len(own) for own in each} == {-(-counted // 3)}
        assert Counter(i for own in each for i in column(own, "_index") if i >= 0) == rows
        for batch in batches if isinstance(recipe, int | sl.Buckets | sl.Budget) else ():
            assert (batch["ids"][:, 0] == batch["label"]).all()


def test_the_stream_is_the_same_on_every_executor_and_after_a_pickle(corpus, plain):
    source = sl.Weighted(sl.Select(corpus, lambda c: c["label"] > 9), "label")
    recipe = sl.Budget(90, by=lambda c: c["ids_length"] + 2)
    first, *others = (
        sl.load(source, recipe, shuffle=True, window=100, workers=w) for w in (0, "auto", (1, 1))
    )
    copy = pickle.loads(pickle.dumps(first))
    expected = plain(first)
    assert all(plain(loader) == expected for loader in (*others, copy))


def test_a_shard_with_no_chosen_row_is_not_read(write):
    folder = write([50, 50, 50])
    loader = sl.load(sl.Select(folder, slice(60, 90)), sl.Buckets(8), shuffle=True)
    (folder / "s0.npz").write_bytes(bytes((folder / "s0.npz").stat().st_size))
    assert sorted(label for batch in loader for label in batch["label"]) == list(range(60, 90))


def test_only_chosen_rows_can_be_too_long(corpus):
    short = sl.Select(corpus, lambda c: c["ids_length"] <= 10)
    assert max(batch["ids"].shape[1] for batch in sl.load(short, sl.Budget(10))) == 10
    with pytest.raises(sl.DataError, match=r"s3.npz: row 4 has length 20"):
        len(sl.load(sl.Select(corpus, [1, 131]), sl.Budget(10)))


@pytest.mark.parametrize("kind", ["table", "a.parquet", "a.arrow"])
def test_only_chosen_rows_must_be_without_nulls(kind, tmp_path, plain):
    rows = {"x": [None, 1.0, None, 3.0], "ids": [None, [1], [None], [3, 4]]}
    source = pa.table({**rows, "text": [None, "a", "b", "c"]})
    if kind != "table":
        write = pyarrow.parquet.write_table if "parquet" in kind else pyarrow.feather.write_feather
        write(source, source := tmp_path / kind)
    whole = sl.Select(source, lambda c: ~np.isnan(c["x"]))
    expected = {"x": [1, 3], "ids": [[1, 0], [3, 4]], "ids_length": [1, 2], "text": ["a", "c"]}
    for chosen in (whole, sl.Weighted(whole, lambda c: c["ids_length"] > 0)):
        assert plain(sl.load(chosen, sl.Buckets(2, 1))) == [expected]
    with pytest.raises(sl.DataError, match="'x' has a null in row 2"):
        list(sl.load(sl.Select(source, [1, 2]), 2))


def test_truncation_counts_each_draw(corpus):
    loader = sl.load(sl.Weighted(corpus, ALL == 131, 5), sl.Budget(10, too_long="truncate"))
    assert [batch["ids"].tolist() for batch in loader] == [[list(range(131, 141))]] * 5
    assert loader.stats().truncated_rows == 5


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda c: sl.Select(c, slice(0, 100)), lambda c: sl.Select(c, slice(1, 101))),
        (lambda c: sl.Select(c, slice(None)), lambda c: c),
        (lambda c: sl.Weighted(c, ALL + 1), lambda c: sl.Weighted(c, ALL + 2)),
    ],
)
def test_a_checkpoint_resumes_its_own_choice_and_refuses_another(corpus, plain, one, other):
    loader = sl.load(one(corpus), 8, shuffle=True)
    batches = iter(loader)
    next(batches)
    state, resumed = loader.state_dict(), sl.load(one(corpus), 8, shuffle=True)
    resumed.load_state_dict(state)
    assert plain(resumed) == plain(batches)
    with pytest.raises(sl.CheckpointError, match="chosen rows"):
        sl.load(other(corpus), 8, shuffle=True).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda c: sl.Select(c, ALL < 0), "chose none"),
        (lambda c: sl.Select(c, []), "chose none"),
        (lambda c: sl.Select(c, [1, 1]), "more than once; sl.Weighted"),
        (lambda c: sl.Select(c, [500]), "names row 500"),
        (lambda c: sl.Select(c, [True]), "1 values, for 500 rows"),
        (lambda c: sl.Select(c, 0.5), "takes a slice"),
        (lambda c: sl.Select(c, lambda c: True), "one value a row"),
        (lambda c: sl.Select(c, lambda c: c["label"]), "True or False"),
        (lambda c: sl.Select(c, lambda c: c["score"]), "no field 'score'.*'ids_length'"),
        (lambda c: sl.Select(c, lambda c: c["label"] > c["label"].mean()), "pass an array"),
        (lambda c: sl.Weighted(c, 130.0 - ALL), r"s3.npz, row 4: the weight is -1"),
        (lambda c: sl.Weighted(c, np.full(500, np.nan)), "the weight is nan"),
        (lambda c: sl.Weighted(c, ALL * 0), "every weight"),
        (lambda c: sl.Weighted(c, [1, 2]), "a weight for each"),
        (lambda c: sl.Select(sl.Weighted(c, "label"), [0]), "whose rows repeat"),
        (lambda c: sl.split(sl.Mix([(c, 1)]), {"all": 1}), "whose rows repeat"),
        (lambda c: sl.split(c, {"train": 90, "val": 10}), "add up to 1"),
        (lambda c: sl.split(c, {"train": 0.9999, "val": 0.0001}), "'val' would get none"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(corpus, make, message):
    with pytest.raises(sl.ConfigError, match=message):
        sl.load(make(corpus), 8)


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([0, 0.1, 1, 1, 3, 50]), min_size=1, max_size=60).filter(any),
    st.integers(1, 200),
    st.sampled_from([None, 4, 20]),
    st.booleans(),
)
def test_each_epoch_has_a_row_its_expected_times_rounded(weights, rows, window, shuffle):
    source = sl.Weighted({"label": np.arange(len(weights))}, weights, rows)
    loader = sl.load(source, 2, window=window, shuffle=shuffle, workers=0)
    expected = np.array(weights) * rows / sum(weights)
    for _ in range(2):
        counts = np.bincount(np.concatenate([b["label"] for b in loader]), minlength=len(weights))
        assert counts.sum() == rows
        assert (abs(counts - expected) < 1 - 1e-9).all()


def test_rare_rows_come_as_often_as_they_should_over_many_epochs(write):
    source = sl.Weighted(write([5] * 8), lambda c: 1 + c["label"] // 20 * 2, rows=4)
    loader = sl.load(source, 4, fields=["label"], workers=0)
    drawn = np.concatenate([batch["label"] for _ in range(150) for batch in loader])
    assert len(set(drawn)) == 40
    assert 0.2 < (drawn < 20).mean() < 0.3


def test_the_repeats_of_a_heavy_shard_are_spread_over_the_epoch(write):
    source = sl.Weighted(write([10] * 40), lambda c: np.where(c["label"] < 10, 39, 1), 4000)
    heavy = np.array(labels(source, 50, shuffle=True, window=500)) < 10
    assert all(0.25 < window.mean() < 0.75 for window in heavy.reshape(8, -1))


def test_a_split_covers_its_source_in_exact_shares_and_never_changes(corpus):
    parts = sl.split(corpus, {"train": 0.8, "val": 0.19, "test": 0.01}, seed=1)
    rows = {name: labels(pickle.loads(pickle.dumps(part))) for name, part in parts.items()}
    assert [len(own) for own in rows.values()] == [400, 95, 5]
    assert sorted(row for own in rows.values() for row in own) == list(ALL)
    assert rows["test"] == [0, 116, 390, 454, 464]
    again = sl.split(parts["val"], {"a": 0.4, "b": 0.6})
    assert sorted(labels(again["a"]) + labels(again["b"])) == rows["val"]


def test_the_parts_of_a_select_stay_apart_when_its_mask_changes(corpus):
    mask = ALL < 400
    parts = sl.split(sl.Select(sl.Select(corpus, mask), slice(100, None)), {"a": 0.5, "b": 0.5})
    first = labels(parts["a"])
    mask[:] = ALL >= 100
    assert sorted(first + labels(parts["b"])) == list(range(100, 400))


@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize(
    "make",
    [
        lambda data: sl.Select(data, "hard"),
        lambda data: sl.Select(data, data["hard"]),
        lambda data: sl.Weighted(data, "hard", 4),
    ],
)
def test_each_loader_keeps_the_choice_that_it_was_made_with(column, make, workers):
    source = make(data := {"label": ALL[:8], "hard": ALL[:8] < 4})
    before = sl.load(source, 2, workers=workers)
    data["hard"][:] = ~data["hard"]
    assert column(before) == column(before) == [0, 1, 2, 3]
    assert column(sl.load(source, 2, workers=workers)) == [4, 5, 6, 7]


def test_a_split_keeps_groups_together_and_strata_in_proportion():
    label = np.arange(1000)
    data = {"label": label, "user": [f"u{n // 5}" for n in label], "rare": label < 100}
    parts = sl.split(data, {"train": 0.8, "val": 0.2}, group="user", stratify="rare")
    train, val = (np.array(labels(part)) for part in parts.values())
    assert not set(train // 5) & set(val // 5)
    assert (len(val), (val < 100).sum()) == (200, 20)


@settings(max_examples=40)
@given(st.lists(st.integers(0, 4), min_size=10, max_size=200), st.integers(0, 9))
def test_strata_are_divided_to_within_a_row_or_two(values, seed):
    strata = np.unique(values, return_inverse=True)[1]
    splits = assign([0.7, 0.3], len(strata), seed, strata=strata)
    assert abs(splits.sum() - 0.3 * len(strata)) <= 0.5 + 1e-9
    assert (abs(np.bincount(strata, splits) - 0.3 * np.bincount(strata)) < 2).all()


@pytest.mark.parametrize("by", ["seconds", lambda c: c["seconds"]])
def test_a_budget_by_a_number_counts_it_rounded_up(by):
    seconds = np.arange(200) % 37 / 2
    loader = sl.load(
        {"row": np.arange(200), "seconds": seconds}, sl.Budget(40, by=by), fields="row"
    )
    counted, batches = len(loader), [batch["row"] for batch in loader]
    assert counted == len(batches) < 65
    assert sorted(np.concatenate(batches)) == list(range(200))
    assert max(len(rows) * np.ceil(seconds[rows].max()) for rows in batches) == 40


def test_a_function_as_by_leaves_room_for_what_a_transform_adds(corpus):
    recipe = sl.Budget(48, by=lambda c: c["ids_length"] + 2, round_to=4)
    add = lambda row: {"ids": np.r_[1, row["ids"], 2]}  # noqa: E731
    shapes = [batch["ids"].shape for batch in sl.load(corpus, recipe, transform=add, workers=0)]
    assert max(rows * width for rows, width in shapes) == 48
    assert {width % 4 for _, width in shapes} == {0}


def test_a_number_as_by_is_refused_where_it_cannot_work(corpus):
    for recipe in (sl.Packed(30, 2, by="label"), sl.Budget(9, by="label", too_long="truncate")):
        with pytest.raises(sl.ConfigError, match="needs the lengths of a ragged field"):
            sl.load(corpus, recipe)
    with pytest.raises(sl.ConfigError, match=r"s0.npz, row 0: `by` is -1"):
        sl.load(corpus, sl.Buckets(4, by=lambda c: c["label"] - 1))
    with pytest.raises(sl.DataError, match=r"s3.npz: row 74 has length 201 in field 'label'"):
        len(sl.load(corpus, sl.Budget(200, by="label")))
    one, other = (sl.load(corpus, sl.Buckets(4, by=lambda c, n=n: c["label"] + n)) for n in (0, 1))
    with pytest.raises(sl.CheckpointError, match="values of by"):
        other.load_state_dict(one.state_dict())


def test_row_numbers_are_refused_once_a_shard_is_skipped(tmp_path):
    (tmp_path / "0.parquet").write_bytes(b"PAR1 cut")
    pa.parquet.write_table(pa.table({"label": [3, 4]}), tmp_path / "1.parquet")
    assert labels(sl.Select(tmp_path, lambda c: c["label"] > 3), on_error="skip") == [4]
    with pytest.raises(sl.ConfigError, match=r"0\.parquet: it was skipped"):
        labels(sl.Select(tmp_path, [0]), on_error="skip")


@pytest.mark.extras
def test_the_labels_of_a_dataframe_are_not_taken_for_row_numbers():
    import pandas as pd

    frame = pd.DataFrame({"label": [5, 6, 7]})
    assert labels(sl.Select(frame, frame[frame.label > 6].index)) == [7]
    shuffled = frame.iloc[[2, 0, 1]]
    assert labels(sl.Select(shuffled, shuffled.label > 6)) == [7]
    with pytest.raises(sl.ConfigError, match="labels are not its row numbers"):
        sl.Select(shuffled, shuffled[shuffled.label > 6].index)
    with pytest.raises(sl.ConfigError, match="another index"):
        sl.Weighted(shuffled, frame.label)


def test_a_split_takes_the_name_of_its_groups():
    with pytest.raises(sl.ConfigError, match="group must be the name of one field"):
        sl.split(ALL, {"a": 0.5, "b": 0.5}, group=ALL // 2)


def test_rows_of_tokens_that_overlap_are_not_split(tmp_path):
    np.save(path := tmp_path / "tokens.npy", np.arange(1000, dtype=np.uint16))
    shares = {"train": 0.5, "val": 0.5}
    assert sl.split(sl.Tokens(path, 17, stride=16), shares).keys() == shares.keys()
    with pytest.raises(sl.ConfigError, match="rows of this source overlap"):
        sl.split(sl.Tokens(path, 64, stride=16), shares)


@pytest.mark.extras
def test_a_mask_in_another_order_is_refused_for_any_data_of_pandas():
    import pandas as pd

    frame = pd.DataFrame({"x": np.arange(8)})
    shuffled = frame.sample(frac=1, random_state=0)
    for source in (shuffled.x, {"x": shuffled.x}, sl.Select(shuffled, slice(None))):
        with pytest.raises(sl.ConfigError, match="another index"):
            sl.Select(source, frame.x > 3)
    part = sl.Select(sl.Select(shuffled, shuffled.x > 1), shuffled[shuffled.x > 1].x > 5)
    assert sorted(next(iter(sl.load(part, 8)))["x"]) == [6, 7]
