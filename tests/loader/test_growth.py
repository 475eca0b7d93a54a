"""Runs whose number of batches in a step, or whose recipe, changes on the way."""

import copy
import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import shardloader as sl

ROWS = 300
GROWING = {0: 2, 3: 6, 7: 4}
CHANGES = [
    (sl.Rows(3), sl.Rows(7)),
    (sl.Buckets(4, 3), sl.Buckets(2, 2)),
    (sl.Budget(48), sl.Budget(100)),
    (sl.Packed(24, 2), sl.Packed(40, 1)),
    (sl.Concat(8, 2), sl.Concat(32, 1)),
]


def tokens(row):
    """Each token is found once in the data, and none is 0."""
    return [100 * row + place + 1 for place in range(1 + row * 7 % 22)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("growth")
    for name, first in {"a": 0, "b": ROWS}.items():
        with sl.ShardWriter(folder / name, shard_rows=70, ragged=["ids"]) as writer:
            for row in range(first, first + ROWS):
                writer.write({"ids": np.array(tokens(row), np.int32)})
    return folder / "a", folder / "b"


def load(source, recipe, sizes, rank=0, world_size=1, total=12, lanes=1, state=None, **options):
    options = {"shuffle": True, "index": True, "workers": 0, "window": 40} | options
    steps, ranks = sl.Steps(sizes, total=total, lanes=lanes), sl.Ranks(rank, world_size)
    loader = sl.load(source, recipe, steps=steps, ranks=ranks, **options)
    if state:
        loader.load_state_dict(state, allow_changes=True)
    return loader


def take(loader, count=None):
    return [{k: np.asarray(v).tolist() for k, v in b.items()} for b in islice(loader, count)]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def sizes_of(schedule, total=12):
    return [schedule[max(start for start in schedule if start <= step)] for step in range(total)]


def together(loaders, sizes):
    """The batches of all ranks, step after step."""
    ranks = [iter(loader) for loader in loaders]
    return [batch for size in sizes for rank in ranks for batch in take(rank, size // len(ranks))]


def delivered(batches):
    return Counter(token for batch in batches for token in np.ravel(batch["ids"]).tolist() if token)


def rows_of(batches):
    return [row for batch in batches for row in np.ravel(batch["_index"]).tolist() if row >= 0]


def draw(batch):
    return batch | {"draw": np.random.random(1)}


@pytest.mark.extras
@pytest.mark.parametrize("recipe", [before for before, _ in CHANGES], ids=repr)
def test_a_schedule_gives_the_same_steps_on_every_world_size(data, recipe):
    mix, sizes = sl.Mix({"a": (data[0], 1), "b": (data[1], {0: 1, 5: 3})}), sizes_of(GROWING)
    options = {"lanes": 2, "batch_transform": draw}
    whole = take(one := load(mix, recipe, GROWING, **options))
    two = [load(mix, recipe, GROWING, rank, 2, **options) for rank in range(2)]
    assert len(whole) == len(one) == 2 * len(two[0]) == sum(sizes)
    assert together(two, sizes) == whole
    assert max(delivered(whole).values()) == 1
    assert len({batch["draw"][0] for batch in whole}) == len(whole)
    for step in (7, 2, 3):
        own = whole[sum(sizes[:step]) :][: sizes[step]]
        one.seek(step)
        assert saved(one)["step"] == step
        assert take(one, sizes[step]) == own
        assert one.trace(step)["_index"].tolist() == rows_of(own)
        assert set(one.trace(step)["batch"].tolist()) == set(range(sizes[step]))


@pytest.mark.parametrize("done", [6, 5])
def test_a_resume_with_another_size_is_the_same_as_a_schedule(data, done):
    recipe = sl.Budget(48)
    whole, first = take(load(data[0], recipe, {0: 2, 3: 6})), load(data[0], recipe, 2)
    before = take(first, done)
    with pytest.raises(sl.CheckpointError, match=r"batches_per_step: 2 in.*6 here.*allow_changes"):
        load(data[0], recipe, 6).load_state_dict(saved(first))
    second = load(data[0], recipe, 6, state=saved(first))
    assert len(second) == len(whole)
    assert before + take(second) == whole
    second.seek(1)
    third = load(data[0], recipe, 6)
    third.load_state_dict(saved(second))
    assert take(third) == whole[2:]


def test_the_world_size_must_divide_only_the_steps_that_are_left(data):
    sizes = {0: 2, 3: 6}
    whole = take(one := load(data[0], 3, sizes))
    with pytest.raises(sl.ConfigError, match="world size of 3 does not divide batches_per_step=2"):
        take(load(data[0], 3, sizes, 0, 3))
    one.seek(3)
    three = [load(data[0], 3, sizes, rank, 3, state=saved(one)) for rank in range(3)]
    assert together(three, [6] * 9) == whole[6:]
    with pytest.raises(sl.ConfigError, match="world size of 2 does not divide batches_per_step=3"):
        take(load(data[0], 3, {0: 2, 5: 3, 9: 4}, 0, 2), 1)


@pytest.mark.parametrize("lanes", [pytest.param(1, marks=pytest.mark.extras), 2])
@pytest.mark.parametrize(
    "before, after",
    [*CHANGES, (sl.Buckets(4), sl.Budget(60)), (sl.Packed(24, 1), sl.Concat(32, 1))],
    ids=repr,
)
def test_another_recipe_loses_and_repeats_no_token(data, before, after, lanes):
    first = load(data[0], before, 2, lanes=lanes, total=500)
    batches, options = take(first, 14), {"lanes": lanes, "total": 500, "state": saved(first)}
    second = load(data[0], after, 4, **options)
    rest = take(second, 240)
    two = [load(data[0], after, 4, rank, 2, **options) for rank in range(2)]
    assert together(two, [4] * 3) == rest[:12]
    assert set(delivered(batches + rest)) == {t for row in range(ROWS) for t in tokens(row)}
    assert max(delivered(batches + rest[:12]).values()) == 1
    assert second.trace(6)["_index"].tolist() == rows_of(batches[12:])
    assert second.trace(8)["_index"].tolist() == rows_of(rest[4:8])


def test_unshuffled_tokens_stay_in_order_while_lines_grow(data):
    batches, state = [], None
    for length, size in [(5, 1), (16, 3), (7, 2), (64, 2)]:
        loader = load(data[0], sl.Concat(length, 2), size, state=state, shuffle=False)
        batches += take(loader, 3 * size)
        state = saved(loader)
        assert np.shape(batches[-1]["ids"]) == (2, length)
    found = [token for batch in batches for token in np.ravel(batch["ids"]).tolist() if token]
    assert found == [token for row in range(ROWS) for token in tokens(row)][: len(found)]


@pytest.mark.extras
@pytest.mark.parametrize("before, after", CHANGES, ids=repr)
def test_the_steps_before_a_change_of_recipe_stay_as_they_were(data, before, after):
    mix = sl.Mix({"a": (data[0], 1), "b": (data[1], 2)}, unit="tokens")
    first = load(mix, before, 2, lanes=2)
    old = take(first, 10)
    first.seek(4)
    take(first, 1)
    second = load(mix, after, 4, lanes=2, state=saved(first))
    rest = take(second)
    assert rest[0] == old[9] and len(rest) == 1 + 7 * 4
    second.seek(2)
    third = load(mix, after, 4, lanes=2)
    third.load_state_dict(saved(second))
    twins = [third, copy.copy(second), pickle.loads(pickle.dumps(second)), second.pipe]
    assert [take(twin) for twin in twins] == [old[4:9] + rest] * 4


def test_rows_that_were_truncated_come_whole_once_there_is_room(data):
    mix = sl.Mix({"a": (data[0], 1), "b": (data[1], 1)}, unit="tokens")
    first = load(mix, sl.Packed(8, 2, too_long="truncate"), 2, lanes=2)
    old = take(first, 8)
    new = take(load(mix, sl.Packed(32, 2, too_long="truncate"), 2, lanes=2, state=saved(first)))
    assert len(set(rows_of(old + new))) == len(rows_of(old + new))
    assert set(delivered(new)) == {token for row in rows_of(new) for token in tokens(row)}


@pytest.mark.parametrize("workers", ["auto", pytest.param((1, 1), marks=pytest.mark.extras)])
def test_workers_make_the_batches_of_both_recipes(data, workers):
    options = {"batch_transform": sl.CausalLM(), "index": False, "window": None}
    first = load(data[0], sl.Concat(8, 2), 2, **options)
    old = take(first, 6)
    new = take(load(data[0], sl.Concat(16, 3), 4, state=saved(first), **options))
    with load(data[0], sl.Concat(16, 3), 4, state=saved(first), workers=workers, **options) as both:
        both.seek(0)
        assert take(both) == old + new


def test_steps_of_another_kind_of_recipe_are_not_made_again(data):
    take(first := load(data[0], sl.Buckets(4), 2), 6)
    second = load(data[0], sl.Packed(32, 2), 2, state=saved(first))
    second.seek(1)
    with pytest.raises(sl.CheckpointError, match=r"step 1 has the recipe Buckets\(4\)"):
        take(second, 1)
    second.seek(3)
    assert len(take(second)) == 18


def test_a_recipe_that_goes_by_a_function_can_change():
    rows, by = {"x": np.arange(100)}, lambda columns: columns["x"] % 9 + 1
    old = take(first := load(rows, sl.Budget(12, by=by), 2), 6)
    second = load(rows, sl.Budget(20, by=by), 2, state=saved(first))
    new = take(second, 8)
    assert not {*rows_of(old)} & {*rows_of(new)}
    second.seek(0)
    assert take(second, 14) == old + new


@pytest.mark.parametrize(
    "before, after, total, reason",
    [
        (sl.Rows(4), sl.Buckets(4), 12, "only one of them goes by the lengths"),
        (sl.Concat(8, 2), sl.Packed(32, 2), 12, "only Concat with overlap=0"),
        (sl.Concat(8, 2, overlap=1), sl.Concat(8, 2), 12, "only Concat with overlap=1"),
        (sl.Rows(4), sl.Rows(8), None, "other settings"),
    ],
)
def test_a_recipe_that_cannot_go_on_is_refused(data, before, after, total, reason):
    take(first := load(data[0], before, 2, total=total), 4)
    with pytest.raises(sl.CheckpointError, match=reason):
        load(data[0], after, 2, total=total, state=saved(first))


@pytest.mark.parametrize(
    "sizes, options, reason",
    [
        ({}, {}, "must begin at step 0"),
        ({5: 4}, {}, "must begin at step 0"),
        ({0: 4, 1.5: 8}, {}, "a step in the schedule"),
        ({0: 4, 5: 0}, {}, "batches_per_step must be at least 1"),
        ({0: 4, 5: 6}, {"lanes": 4}, "lane count of 4 does not divide batches_per_step=6"),
        ({0: 4, 5: 8}, {"total": None}, "pass total="),
    ],
)
def test_a_bad_schedule_is_refused(sizes, options, reason):
    with pytest.raises(sl.ConfigError, match=reason):
        sl.Steps(sizes, **{"total": 10} | options)


def test_a_schedule_is_a_value():
    assert sl.Steps({0: 4, 9: 4}, total=10) == sl.Steps(4, total=10)
    assert len({sl.Steps({0: 4, 5: 8}, total=9), sl.Steps({5: 8, 0: 4, 7: 8}, total=9)}) == 1
