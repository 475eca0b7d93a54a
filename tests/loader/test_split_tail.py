"""`tail="split"`: ranks take equal steps, and no row comes twice."""

import pickle
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader.plan.position import digest

ONE_SHAPE = [
    sl.Rows(4, "pad"),
    sl.Rows(4, "drop"),
    sl.Buckets(4, widths=[9], last="pad"),
    sl.Packed(20, 2),
    sl.Concat(8, 1),
    sl.Concat(6, 3),
]
OTHERS = [sl.Rows(4), sl.Buckets(4, 2), sl.Budget(30), sl.Buckets(3, widths=[5], too_long="drop")]


def documents(rows):
    """Each token is there once, and none is 0."""
    return {"ids": [[100 * n + 1 + k for k in range(1 + n * 5 % 9)] for n in range(rows)]}


def tokens(batches):
    return [token for batch in batches for token in batch["ids"].ravel().tolist() if token]


def on_ranks(source, recipe, world_size, tail=None, workers=0, **options):
    ranks = [sl.Ranks(rank, world_size, tail) for rank in range(world_size)]
    return [sl.load(source, recipe, ranks=own, workers=workers, **options) for own in ranks]


def rows(loader):
    return [batch["data"].tolist() for batch in loader]


@settings(max_examples=40)
@given(
    st.integers(1, 60),
    st.sampled_from(ONE_SHAPE + OTHERS),
    st.none() | st.integers(8, 30),
    st.booleans(),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), max_size=2),
    st.integers(1, 5),
)
def test_any_recipe_gives_equal_steps_and_each_token_once_on_any_world_sizes(
    count, recipe, window, shuffle, chain, last
):
    data, options = documents(count), {"window": window, "shuffle": shuffle}
    whole, state, found = list(sl.load(data, recipe, workers=0, **options)), None, []
    for world_size, steps in [*chain, (last, None)]:
        loaders = on_ranks(data, recipe, world_size, "split", **options)
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        left = len(loaders[0]) - sum(done for _, done in (state or {}).get("splits", ()))
        try:
            streams = [list(islice(loader, steps)) for loader in loaders]
        except sl.ConfigError:
            ids = set(tokens(whole)) - set(found)
            units = ids if isinstance(recipe, sl.Concat) else {token // 100 for token in ids}
            assert len(units) < left * world_size
            return
        assert {len(stream) for stream in streams} == {min(left, steps or left)}
        for batch in (batch for stream in streams for batch in stream):
            assert tokens([batch])
            assert recipe not in ONE_SHAPE or len(batch["ids"]) == len(whole[0]["ids"])
            found += tokens([batch])
        if (state := loaders[-1].state_dict())["epoch"]:
            break
    assert sorted(found) == sorted(tokens(whole))


@pytest.mark.parametrize("workers", [0, "auto"])
def test_it_is_the_default_in_stored_order_and_divides_the_largest_of_the_last(workers):
    loaders = on_ranks(np.arange(10), 4, 2, workers=workers)
    assert list(map(rows, loaders)) == [[[0, 1, 2, 3], [4, 5]], [[6, 7], [8, 9]]]
    assert [loader.stats().repeated_rows for loader in loaders] == [0, 0]
    assert list(map(rows, on_ranks(np.arange(3), 64, 3))) == [[[0]], [[1]], [[2]]]


def test_shuffles_and_steps_repeat_by_default():
    for options in {"shuffle": True}, {"steps": sl.Steps(2)}:
        assert sl.load(np.arange(6), 2, **options).state_dict()["settings"]["tail"] == "repeat"
    with pytest.raises(sl.ConfigError, match='tail="split" cannot divide'):
        on_ranks(np.arange(6), 2, 2, "split", steps=sl.Steps(2))


def test_full_batches_get_filler_only_if_it_is_marked_or_asked_for():
    data, recipe = np.arange(1, 8), sl.Rows(2, "drop")
    assert list(map(rows, on_ranks(data, recipe, 2))) == [[[1, 2]], [[3, 4]]]
    assert rows(on_ranks(data, recipe, 2, "split")[1]) == [[5, 0], [6, 0]]
    marked = on_ranks(data, recipe, 2, index=True)[1]
    assert [batch["_index"].tolist() for batch in marked] == [[4, -1], [5, -1]]


def test_concat_is_cut_between_lines_if_it_can_be_and_keeps_its_overlap():
    def lines(recipe):
        loaders = on_ranks({"ids": [list(range(1, 10))]}, recipe, 2)
        return [batch["ids"].tolist() for loader in loaders for batch in loader]

    assert lines(sl.Concat(6, 2)) == [[[1, 2, 3, 4, 5, 6], [0] * 6], [[7, 8, 9, 0, 0, 0], [0] * 6]]
    assert lines(sl.Concat(9, 1, overlap=1)) == [
        [[1, 2, 3, 4, 5, 0, 0, 0, 0]],
        [[5, 6, 7, 8, 9, 0, 0, 0, 0]],
    ]


def test_batches_of_one_row_need_a_choice_on_every_rank_which_a_resume_may_make():
    for loader in on_ranks(np.arange(3), 1, 2):
        with pytest.raises(sl.ConfigError, match=r'3 batches .* 2 ranks.*tail="repeat"'):
            next(iter(loader))
    before = on_ranks(np.arange(6), 2, 2)[0]
    assert next(iter(before))["data"].tolist() == [0, 1]  # and the other rank has had row 4
    for tail in None, "repeat":
        for loader in (loaders := on_ranks(np.arange(6), 2, 4, tail)):
            loader.load_state_dict(before.state_dict())
        if tail is None:
            with pytest.raises(sl.ConfigError, match='tail="repeat"'):
                rows(loaders[0])
    assert list(map(rows, loaders))[:2] == [[[2, 3]], [[5]]]


def test_a_state_from_when_the_default_repeated_goes_on_repeating():
    old, new = (on_ranks(np.arange(6), 2, 2, tail)[1] for tail in ("repeat", None))
    next(iter(old))
    new.load_state_dict(old.state_dict())
    assert rows(pickle.loads(pickle.dumps(new))) == rows(new) == [[4, 5]]
    assert rows(new) == rows(new.pipe) == [[4, 5], [4, 5]]
    state = {key: value for key, value in old.state_dict().items() if key != "check"}
    state["settings"]["tail"] = "drop"
    with pytest.raises(sl.CheckpointError, match="tail"):
        new.load_state_dict({**state, "check": digest(state)})


def test_a_pipes_parts_and_a_mixs_statistics_have_the_divided_batches():
    loader = on_ranks(np.arange(10), 4, 2)[1]
    parts = pickle.loads(pickle.dumps(loader.pipe.split(2)))
    assert list(map(rows, parts)) == [[[6, 7]], [[8, 9]]]
    mix = sl.Mix({"a": (np.arange(3), 1), "b": (np.arange(3, 6), 1)})
    loaders = on_ranks(mix, 6, 2, transform=lambda row: row)
    assert sorted(row for loader in loaders for row in rows(loader)[0]) == list(range(6))
    assert [sum(loader.stats().sources[name].rows for loader in loaders) for name in "ab"] == [3, 3]


def test_the_full_form_divides_batches_of_files_that_it_reads_in_order(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(8))
    np.save(tmp_path / "b.npy", np.arange(8, 9))
    found = [
        np.ravel(batch).tolist()
        for rank in range(2)
        for batch in sl.DatasetLoader(
            f"{tmp_path}/*.npy", "sequential", None, sl.Rows(4), ranks=sl.Ranks(rank, 2)
        )
    ]
    assert found == [[0, 1, 2, 3], [4, 5], [6, 7], [8]]
