import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.plan.ranks import RankInfo, Split

worlds = st.integers(1, 5)


@given(
    st.integers(0, 60),
    st.lists(st.tuples(worlds, st.integers(0, 9)), max_size=4),
    worlds,
    st.sampled_from(["repeat", "drop"]),
)
def test_any_chain_of_splits_gives_equal_steps_and_each_batch_once(total, chain, last, tail):
    history, taken = [], []
    for world_size, steps in [*chain, (last, total)]:
        split = Split.after(total, history, RankInfo(0, world_size, tail))
        for rank in range(world_size):
            own = [batch for interval in split.own(rank) for batch in range(*interval)]
            assert len(own) + (split.repeat(rank) is not None) == split.steps(0)
            taken += own[:steps]
        history.append((world_size, min(steps, split.steps(0))))
    assert len(set(taken)) == len(taken) == total - split.dropped and split.dropped < last


recipes = st.sampled_from(
    [sl.Rows(4), sl.Rows(5, "pad"), sl.Buckets(3, 3), sl.Budget(50), sl.Packed(40, 2)]
)


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=4).filter(any),
    recipes,
    st.none() | st.integers(5, 60),
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 4)), max_size=3),
    st.integers(1, 3),
    st.booleans(),
)
def test_restarts_on_any_world_sizes_give_every_row_once(
    write, column, sizes, recipe, window, chain, last, mix
):
    folder, state, rows = write(sizes), None, []
    source = sl.Mix([(folder, 1)]) if mix else folder
    for world_size, steps in [*chain, (last, 10_000)]:
        states, counts = [], set()
        for rank in range(world_size):
            loader = sl.load(
                source,
                recipe,
                shuffle=True,
                window=window,
                index=True,
                workers=0,
                ranks=sl.Ranks(rank, world_size),
            )
            if state:
                loader.load_state_dict(state)
                assert loader.state_dict() == state
            batches = [batch for _, batch in zip(range(steps), loader, strict=False)]
            rows += column(batches, "_index")
            counts.add(len(batches))
            states.append(json.loads(json.dumps(loader.state_dict())))
        state = states[0]
        assert len(counts) == 1 and all(other == state for other in states)
        if state["epoch"]:
            break
    assert sorted(row for row in rows if row >= 0) == list(range(sum(sizes)))


@settings(max_examples=20)
@given(
    recipes, st.integers(1, 3), st.lists(st.integers(0, 9), min_size=1, max_size=4), st.booleans()
)
def test_restarts_on_one_world_size_give_the_unbroken_runs_batches(
    write, plain, recipe, world_size, chain, full_form
):
    folder = write([9, 14, 0, 6, 0])
    ranks = sl.Ranks(world_size - 1, world_size)

    def make():
        if full_form:
            return sl.DatasetLoader(
                f"{folder}/*.npz",
                "random",
                lambda paths: sl.NumpyDataset(paths[0]),
                lambda data: sl.FixedBucketSampler(
                    data.transform(lambda ids, _: len(ids)), 3, 2, shuffle=True
                ),
                batchify_fn=lambda rows: [rows, random.random()],
                ranks=ranks,
            )
        return sl.load(
            folder,
            recipe,
            shuffle=True,
            window=12,
            workers=0,
            ranks=ranks,
            transform=lambda row: {**row, "noise": np.random.rand()},
        )

    def take(loader, steps):
        batches = []
        while len(batches) < steps:
            batches += [plain(b) for _, b in zip(range(steps - len(batches)), loader, strict=False)]
        return batches

    broken, state = [], make().state_dict()
    for steps in chain:
        (loader := make()).load_state_dict(state)
        loader.set_epoch(state["epoch"])
        broken += take(loader, steps)
        state = loader.state_dict()
    assert broken == take(make(), sum(chain))


def on_ranks(source, recipe, world_size, tail="repeat", **settings):
    ranks = [sl.Ranks(rank, world_size, tail) for rank in range(world_size)]
    return [sl.load(source, recipe, index=True, workers=0, ranks=r, **settings) for r in ranks]


@pytest.mark.parametrize(("sizes", "world_size"), [([5, 17, 40, 900], 3), ([300], 8), ([20], 8)])
@pytest.mark.parametrize("recipe", [8, sl.Buckets(8, 2)])
def test_ranks_take_equal_steps_whatever_the_shards(write, column, sizes, world_size, recipe):
    loaders = on_ranks(write(sizes), recipe, world_size, shuffle=True, window=100)
    lengths, streams = [len(loader) for loader in loaders], [list(loader) for loader in loaders]
    assert (
        lengths
        == [len(stream) for stream in streams]
        == [lengths[0]] * world_size
        != [0] * world_size
    )
    rows = Counter(row for stream in streams for row in column(stream, "_index"))
    assert rows.pop(-1, 0) == sum(loader.stats().repeated_rows for loader in loaders)
    assert rows == Counter(range(sum(sizes)))


def test_eleven_rows_on_four_ranks_under_each_tail(write, column):
    folder = write([11])
    streams = {
        tail: [column(r, "_index") for r in on_ranks(folder, 1, 4, tail)]
        for tail in ("repeat", "uneven", "drop")
    }
    assert streams["repeat"] == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, -1]]
    assert streams["uneven"] == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10]]
    assert streams["drop"] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    list(loader := on_ranks(folder, 1, 4, "drop")[0])
    assert loader.stats().dropped_batches == 3


def test_no_rank_is_silently_empty(write):
    with pytest.raises(sl.ConfigError, match="2 batches for 4 ranks"):
        list(on_ranks(write([2]), 1, 4, "drop")[0])
    with pytest.warns(RuntimeWarning, match="rank 3 has none"):
        assert list(on_ranks(write([2]), 1, 4, "uneven")[3]) == []


def test_draws_differ_by_rank_and_epoch_and_epochs_can_be_set_back(write):
    folder = write([1])
    draw = {"batch_transform": lambda batch: random.random()}
    assert len({next(iter(loader)) for loader in on_ranks(folder, 1, 3, **draw)}) == 3
    with sl.load(write([50]), 5, workers=(1, 2), **draw) as loader:
        passes = [loader.set_epoch(epoch) or list(loader) for epoch in (0, 1, 0)]
    assert passes[0] == passes[2] and not set(passes[0]) & set(passes[1])


def test_auto_reads_the_environment_at_first_use(write, column, monkeypatch):
    folder = write([12])
    loader, alone = sl.load(folder, 2, workers=0), sl.load(folder, 2, workers=0, ranks=None)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(sl.ConfigError, match="has no rank"):
        len(loader)
    monkeypatch.setenv("RANK", "1")
    assert (column(loader), len(alone)) == ([4, 5, 6, 7], 6)


@pytest.mark.parametrize("recipe", [10, sl.Buckets(10, 2)])
def test_a_rank_and_a_resumed_run_open_only_the_shards_they_need(write, column, recipe):
    folder = write([20] * 12)

    def make():
        return on_ranks(folder, recipe, 2, window=20)[1]

    batches = iter(loader := make())
    for _ in range(len(loader) - 2):
        next(batches)
    state, rest = loader.state_dict(), column(batches)
    for number in range(min(rest) // 20):
        (folder / f"s{number}.npz").write_bytes(b"")
    (resumed := make()).load_state_dict(state)
    assert column(resumed) == rest and min(rest) >= 200


def test_the_full_form_on_several_ranks_counts_by_running_its_functions(corpus, column):
    def make(rank, world_size):
        return sl.DatasetLoader(
            f"{corpus}/*.npz",
            "random",
            lambda paths: sl.NumpyDataset(paths[0]).get_field("label"),
            sl.Rows(16),
            batchify_fn=lambda rows: {"label": rows},
            ranks=sl.Ranks(rank, world_size),
        )

    batches = iter(alone := make(0, 1))
    rows = column(next(batches) for _ in range(3))
    for rank in range(3):
        (loader := make(rank, 3)).load_state_dict(alone.state_dict())
        assert len(loader) == 3 + 10
        rows += column(loader)
    assert sorted(rows) == list(range(500))


def test_a_length_asked_before_the_ranks_exist_does_not_fix_them(write, column, monkeypatch):
    loader = sl.load(write([12]), 2, workers=0)
    assert len(loader) == 6
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "2")
    assert column(loader) == [8, 9, 10, 11]
