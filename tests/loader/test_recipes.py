import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.ordering import histogram
from shardloader.plan.recipes.base import Shuffle, padding_share

sizes, lasts = st.integers(1, 9), st.sampled_from(["keep", "drop", "pad"])
cuts = st.sampled_from(["truncate", "drop"])
recipes = st.one_of(
    st.builds(sl.Rows, sizes, lasts),
    st.builds(sl.Buckets, sizes, sizes, round_to=sizes, last=lasts),
    st.builds(sl.Buckets, sizes, widths=st.lists(st.integers(1, 30), min_size=1), too_long=cuts),
    st.builds(
        sl.Budget, st.integers(9, 80), round_to=sizes, max_rows=st.none() | sizes, too_long=cuts
    ),
    st.builds(sl.Packed, st.integers(1, 50), sizes, too_long=cuts),
)


@settings(max_examples=300)
@given(
    recipes,
    st.lists(st.integers(0, 40), min_size=2, max_size=120),
    st.none() | sizes,
    st.booleans(),
)
def test_a_histogram_tells_the_batches_that_the_rows_make(recipe, lengths, seed, two_fields):
    fields = 2 if two_fields and not getattr(recipe, "widths", None) else 1
    table = np.array(lengths[: len(lengths) // fields * fields]).reshape(-1, fields)
    recipe = recipe._fitted(*histogram(table))
    batches = recipe._cut(table, Shuffle(seed))
    rows = batches.run(0, len(batches)).rows.tolist()
    assert len(set(rows)) == len(rows) and (batches.sizes > 0).all()
    assert recipe._count(*histogram(table)) == (len(batches), len(table) - len(rows))
    assert "drop" in (recipe.last, recipe.too_long) or len(rows) == len(table)


@pytest.fixture
def load(write):
    def load(lengths, recipe, **settings):
        folder = write([len(lengths)], length=lengths.__getitem__)
        return sl.load(folder, recipe, index=True, workers=0, **settings)

    return load


@pytest.mark.parametrize("lengths", [[5] * 9, [0] * 9, [0, 3, 0], [1, 9, 4]])
@pytest.mark.parametrize("recipe", [sl.Buckets(2, 50), sl.Budget(20), sl.Packed(9, 2)])
def test_equal_zero_and_few_lengths_lose_no_row(load, column, lengths, recipe):
    found = column(load(lengths, recipe, shuffle=True), "_index")
    assert sorted(n for n in found if n >= 0) == list(range(len(lengths)))


def test_unshuffled_buckets_equal_a_fixed_bucket_sampler_with_optimal_keys(load):
    lengths = [n * n % 31 for n in range(90)]
    sampler = sl.FixedBucketSampler(lengths, 4, 5, bucket_scheme=sl.OptimalBuckets())
    assert [batch["label"].tolist() for batch in load(lengths, sl.Buckets(4, 5))] == list(sampler)


def test_widths_and_padding_the_last_give_fixed_shapes(load):
    batches = list(load([1, 2, 3, 7, 4, 2], sl.Buckets(4, widths=[4, 8], last="pad")))
    assert [batch["ids"].shape for batch in batches] == [(4, 8), (4, 4), (4, 4)]
    assert batches[0]["_index"].tolist() == [3, -1, -1, -1]
    assert batches[0]["ids_length"].tolist() == [7, 0, 0, 0]


def test_dropped_rows_are_counted(load, column):
    for recipe in (sl.Rows(3, last="drop"), sl.Budget(8, too_long="drop")):
        loader = load([1, 9, 2, 9, 3], recipe)
        assert (len(column(loader)), loader.stats().dropped_rows) == (3, 2)


def test_a_budget_counts_padding_and_rounding(load):
    shapes = [batch["ids"].shape for batch in load([3, 3, 3, 50], sl.Budget(64, round_to=8))]
    assert shapes == [(1, 56), (3, 8)]
    assert [batch["ids"].shape for batch in load([0, 0, 0], sl.Budget(64))] == [(3, 0)]
    assert [len(batch["ids"]) for batch in load([1] * 5, sl.Budget(64, max_rows=2))] == [2, 2, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda **k: sl.Budget(64, **k),
        lambda **k: sl.Packed(64, 1, **k),
        lambda **k: sl.Buckets(1, widths=[64], **k),
    ],
)
def test_a_row_at_the_limit_fits_and_one_over_follows_the_policy(load, make):
    assert [batch["ids"].shape for batch in load([64], make())] == [(1, 64)]
    with pytest.raises(sl.DataError, match=r"s0\.npz: row 1 has length 65 in field 'ids'"):
        next(iter(load([3, 65], make())))
    for transform in (None, lambda row: row):
        (batch,) = load([65], make(too_long="truncate"), transform=transform)
        assert batch["ids"].tolist() == [list(range(64))]
    loader = load([3, 65], make(), on_error="skip")
    assert (len(list(loader)), loader.stats().skipped_rows) == (1, 1)


@pytest.mark.parametrize("recipe", [sl.Budget(8), sl.Packed(8, 1), sl.Buckets(2, widths=[4])])
def test_a_transform_that_outgrows_the_room_is_an_error(load, recipe):
    loader = load([4, 4], recipe, transform=lambda row: {"ids": np.pad(row["ids"], (0, 1))})
    with pytest.raises(sl.DataError, match=r"s0\.npz, row.*outgrow"):
        list(loader)


def test_rows_of_equal_length_meet_other_partners_each_epoch(load):
    loader = load([4] * 40, sl.Budget(16), shuffle=True)
    first, second = ({frozenset(batch["label"].tolist()) for batch in loader} for _ in range(2))
    assert len(first & second) <= 1


def test_packed_lines_hold_whole_rows_with_segments_and_positions(load):
    lengths = [n * 5 % 13 for n in range(200)]
    fields = {"ids": sl.Field(pad=-1, mask="mask"), "label": "label"}
    batches = list(load(lengths, sl.Packed(32, 3), shuffle=True, fields=fields))
    for batch in batches:
        assert batch["ids"].shape == (3, 32)
        for line in range(3):
            rows = [n for n in batch["_index"][line].tolist() if n >= 0]
            items = [(n + i, s + 1, i, 1) for s, n in enumerate(rows) for i in range(lengths[n])]
            arrays = (
                batch[k][line].tolist() for k in ("ids", "ids_segment", "ids_position", "mask")
            )
            assert list(zip(*arrays, strict=True)) == items + [(-1, 0, 0, 0)] * (32 - len(items))
            assert batch["label"][line, : len(rows)].tolist() == rows
    assert len(batches) == -(-sum(max(n, 1) for n in lengths) // 96)


def test_packing_takes_as_many_lines_as_best_fit_row_by_row():
    lengths = np.random.default_rng(0).integers(1, 70, 3000)
    rooms = []
    for length in sorted(lengths, reverse=True):
        fitting = [room for room in rooms if room >= length]
        room = rooms.pop(rooms.index(min(fitting))) if fitting else 100
        rooms.append(room - length)
    assert len(sl.Packed(100, 1)._cut(lengths[:, None], Shuffle(0))) == len(rooms)


@pytest.fixture
def pairs(tmp_path):
    rng = np.random.default_rng(1)
    with sl.ShardWriter(tmp_path / "pairs", ragged=["src", "tgt"], shard_rows=100) as writer:
        for a, b in rng.integers(1, 30, (300, 2)):
            writer.write({"src": np.ones(a, "i4"), "tgt": np.ones((b, 2), "f4")})
    return tmp_path / "pairs"


def test_a_budget_holds_for_each_of_several_fields(pairs):
    loader = sl.load(pairs, sl.Budget(100, by=("src", "tgt"), round_to=4), shuffle=True, workers=0)
    shapes = [(*batch["src"].shape, batch["tgt"].shape[1]) for batch in loader]
    assert all(rows * max(a, b) <= 100 and a % 4 == b % 4 == 0 for rows, a, b in shapes)
    assert sum(rows for rows, _, _ in shapes) == 300
    with pytest.raises(sl.ConfigError, match="several fields are ragged"):
        sl.load(pairs, sl.Budget(100))


def test_widths_may_differ_by_field_and_unpacked_ragged_fields_come_by_segment(pairs):
    recipe = sl.Buckets(8, by=("src", "tgt"), widths=[(8, 16), (32, 30)])
    widths = {(b["src"].shape[1], b["tgt"].shape[1]) for b in sl.load(pairs, recipe, workers=0)}
    assert widths == {(8, 16), (32, 30)}
    for batch in sl.load(pairs, sl.Packed(64, 2, by="src"), workers=0):
        assert batch["tgt"].shape[:2] == (2, batch["src_segment"].max())
        assert np.array_equal(batch["tgt"].sum(axis=(2, 3)), 2 * batch["tgt_length"])


def test_the_estimate_of_padding_matches_a_loader(load):
    lengths = np.random.default_rng(2).geometric(0.05, 4000).tolist()
    for recipe in (sl.Rows(32), sl.Buckets(32), sl.Budget(512), sl.Packed(256, 2)):
        list(loader := load(lengths, recipe, shuffle=True))
        estimate = padding_share(recipe, *np.unique(lengths, return_counts=True))
        assert estimate == pytest.approx(loader.stats().padding_share, abs=0.02)


def test_recipes_sample_any_dataset():
    rows = [([1] * n, n) for n in (5, 1, 5, 1, 9)]
    assert list(sl.Rows(2)(rows)) == [[0, 1], [2, 3], [4]]
    assert list(sl.Budget(10)(rows)) == list(sl.Buckets(2, 3)(rows)) == [[4], [0, 2], [1, 3]]
    assert sorted(itertools.chain(*sl.Rows(2)(rows, shuffle=True))) == list(range(5))
    for recipe in (sl.Packed(8, 1), sl.Rows(2, last="pad")):
        with pytest.raises(sl.ConfigError, match=r"sl\.load"):
            recipe(rows)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sl.Buckets(0),
        lambda: sl.Buckets(4, 0),
        lambda: sl.Buckets(4, widths=[]),
        lambda: sl.Buckets(4, widths=[6], round_to=4),
        lambda: sl.Buckets(4, widths=[(4, 4)]),
        lambda: sl.Budget(4, round_to=8),
        lambda: sl.Budget(8, by=3),
        lambda: sl.Packed(8, 0),
        lambda: sl.Rows(4, last="fill"),
    ],
)
def test_bad_recipes_are_refused_when_made(make):
    with pytest.raises(sl.ConfigError):
        make()


def test_a_transforms_new_field_is_packed_only_if_it_is_as_long_as_the_packed_one(load):
    def transform(row):
        return {"ids": row["ids"], "twice": 2 * row["ids"], "box": np.ones(40)}

    (batch,) = load([3, 5], sl.Packed(8, 1), transform=transform)
    assert np.array_equal(batch["twice"], 2 * batch["ids"]) and batch["box"].shape == (1, 2, 40)
