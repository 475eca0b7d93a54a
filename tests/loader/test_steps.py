"""Steps: the same on every world size, level across ranks, with a mix that changes."""

import copy
import json
import pickle
import random
import shutil
import zlib
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl

RECIPES = [
    sl.Rows(3),
    sl.Buckets(4, 3),
    sl.Buckets(4, widths=[8, 16], too_long="truncate"),
    sl.Budget(48),
    sl.Packed(32, 2),
    sl.Concat(16, 2),
]
SIZES = {"a": [40, 0, 3, 37], "b": [31], "c": [4, 3]}


def length(label):
    return 1 + label * 7 % 22


@pytest.fixture(scope="module")
def data(write):
    """Three sources. Their labels count from 0, 1,000 and 2,000."""
    return {name: write(sizes, length, 1000 * n) for n, (name, sizes) in enumerate(SIZES.items())}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two sources with long-tailed lengths, the second three times as long."""
    folder, rng = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    for name, scale in {"short": 10, "long": 30}.items():
        lengths = 1 + (scale * rng.lognormal(0, 0.6, 20_000)).astype(int).clip(0, 250)
        offsets = np.cumsum([0, *lengths])
        members = {"ids.values": np.ones(offsets[-1], np.uint8), "ids.offsets": offsets}
        np.savez(folder / f"{name}.npz", **members)
    return folder / "short.npz", folder / "long.npz"


def mix(data, unit="rows", **weights):
    return sl.Mix({name: (data[name], weight) for name, weight in weights.items()}, unit=unit)


def load(source, recipe, steps, rank=0, world_size=1, tail="repeat", **options):
    options = {"shuffle": True, "index": True, "workers": 0} | options
    return sl.load(source, recipe, steps=steps, ranks=sl.Ranks(rank, world_size, tail), **options)


def listed(batches):
    return [{key: np.asarray(value).tolist() for key, value in batch.items()} for batch in batches]


def together(loaders, per_step, steps=None):
    """The batches of all ranks, step after step."""
    own = per_step // len(loaders)
    ranks = [listed(islice(loader, steps and steps * own)) for loader in loaders]
    assert len(set(map(len, ranks))) == 1
    return [b for at in range(0, len(ranks[0]), own) for rank in ranks for b in rank[at : at + own]]


def indexes(batches):
    return [row for batch in batches for row in np.ravel(batch["_index"]).tolist() if row >= 0]


def through_json(state):
    return json.loads(json.dumps(state))


recipes, windows = st.sampled_from(RECIPES), st.sampled_from([None, 7, 30])
divisors, units = st.sampled_from([1, 2, 3, 6]), st.sampled_from(["rows", "tokens"])
weights = st.tuples(*[st.sampled_from([0, 1, 2.5])] * 3).filter(any)
edits = st.dictionaries(st.integers(1, 7), weights, max_size=3)


def scheduled(data, unit, first, changes):
    stages = {0: first} | changes
    own = {name: {step: w[n] for step, w in stages.items()} for n, name in enumerate(SIZES)}
    return mix(data, unit, **own)


@settings(max_examples=12)
@given(recipes, windows, divisors, divisors, st.sampled_from(["repeat", "drop"]), st.booleans())
def test_an_epoch_has_the_same_steps_on_every_world_size(
    data, recipe, window, lanes, world_size, tail, shuffle
):
    def ranks(count, steps=sl.Steps(6, lanes=lanes)):  # noqa: B008
        options = {"window": window, "shuffle": shuffle}
        return [load(data["a"], recipe, steps, r, count, tail, **options) for r in range(count)]

    (one,), (plain,) = ranks(1), ranks(1, None)
    planned, batches, without = len(one), listed(one), listed(plain)
    assert together(ranks(world_size), 6) == batches
    fresh = [batch for batch in batches if indexes([batch])]
    assert len(batches) == planned == (len(without) + 5 * (tail == "repeat")) // 6 * 6
    assert len(fresh) + one.stats().dropped_batches == len(without)
    assert not Counter(map(str, fresh)) - Counter(map(str, without))
    assert one.epoch == 1


@pytest.mark.extras
@settings(max_examples=12)
@given(recipes, windows, divisors, divisors, units, weights, edits, st.integers(0, 7))
def test_a_run_has_the_same_steps_on_every_world_size_and_after_a_restart(
    data, recipe, window, lanes, world_size, unit, first, changes, stop
):
    source, steps = scheduled(data, unit, first, changes), sl.Steps(6, total=8, lanes=lanes)
    one = load(source, recipe, steps, window=window)
    before = listed(islice(one, 6 * stop))
    state, after = through_json(one.state_dict()), listed(one)
    ranks = [load(source, recipe, steps, r, world_size, window=window) for r in range(world_size)]
    for loader in ranks:
        loader.load_state_dict(state)
    assert together(ranks, 6) == after
    assert all(loader.state_dict() == one.state_dict() for loader in ranks)
    assert len(before + after) == len(one) == 48
    one.seek(0)
    assert listed(islice(one, 6 * stop)) == before
    assert ranks[-1].trace(stop)["_index"].tolist() == indexes(after[:6])


@pytest.mark.extras
@settings(max_examples=12)
@given(recipes, windows, divisors, units, weights, edits)
def test_a_schedule_equals_the_same_edits_at_resumes(
    data, recipe, window, lanes, unit, first, changes
):
    def make(source, total):
        return load(source, recipe, sl.Steps(6, total=total, lanes=lanes), window=window)

    stages, batches, state, known = sorted(({0: first} | changes).items()), [], None, 0
    for (_, shares), stop in zip(stages, [*sorted(changes), 9], strict=True):
        known = max(known, np.flatnonzero(shares)[-1] + 1)  # a source is added when it is needed
        loader = make(mix(data, unit, **dict(zip(SIZES, shares[:known], strict=False))), stop)
        if state:
            loader.load_state_dict(state, allow_changes=True)
        batches += listed(loader)
        state = through_json(loader.state_dict())
    assert batches == listed(make(scheduled(data, unit, first, changes), 9))
    loader.seek(0)
    assert listed(loader) == batches


@settings(max_examples=15)
@given(recipes, windows, units, weights, edits, st.sampled_from([*SIZES, "shuffled"]))
def test_every_source_is_planned_pass_by_pass_and_no_row_is_lost(
    data, recipe, window, unit, first, changes, name
):
    """After the changes one source runs alone. At the end of some window, it must have given whole
    passes and the start of the next. Shuffled, that is its stored start if it is one piece."""
    if shuffle := name == "shuffled":
        name, window = "b", None
    source = scheduled(data, unit, first, changes | {8: [name == other for other in SIZES]})
    loader = load(source, recipe, sl.Steps(2, total=200), window=window, shuffle=shuffle)
    labels = range(start := 1000 * list(SIZES).index(name), start + sum(SIZES[name]))
    seen = Counter({(label, at): 0 for label in labels for at in range(min(length(label), 16))})
    for number, batch in enumerate(loader):
        seen.update(filter(seen.__contains__, tokens_of(batch)))
        counts = list(seen.values())
        in_turn = counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1
        if number >= 16 and counts[-1] and in_turn:
            return
    pytest.fail(f"the tokens of {name} have come {set(counts)} times")


def tokens_of(batch):
    """(label, place in its row) of each token."""
    ids = batch["ids"]
    if "ids_segment" in batch:
        real = batch["ids_segment"] > 0
        labels = np.take_along_axis(batch["label"], np.maximum(batch["ids_segment"] - 1, 0), 1)
    else:
        real = np.arange(ids.shape[1]) < batch["ids_length"][:, None]
        labels = np.broadcast_to(batch["label"][:, None], ids.shape)
    return zip(labels[real].tolist(), (ids - labels)[real].tolist(), strict=True)


@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_changes_neither_lose_nor_repeat_a_token_of_the_first_pass(write, data, recipe):
    source = {"a": (write([300], length), 1), "b": (data["b"], {0: 0, 1: 1, 3: 0, 4: 2, 6: 0})}
    loader = load(sl.Mix(source), recipe, sl.Steps(2, total=500), window=24, shuffle=False)
    tokens = []
    for batch in loader:
        tokens += [token for token in tokens_of(batch) if token[0] < 200]
        if 250 in batch["label"]:
            break
    most = 16 if recipe.too_long == "truncate" else 99
    assert sorted(tokens) == [(n, at) for n in range(200) for at in range(min(length(n), most))]


def test_a_change_keeps_every_pair_of_neighbours_with_overlap(write, data):
    source = {"a": (write([100], length), 1), "b": (data["b"], {n: n % 2 for n in range(9)})}
    loader = load(sl.Mix(source), sl.Concat(8, 1, overlap=1), sl.Steps(1, total=100), shuffle=False)
    lines = [list(tokens_of(batch)) for batch in loader]
    pairs = Counter(b for line in lines for a, b in zip(line, line[1:]) if a[0] == b[0] < 30)  # noqa: B905, RUF007
    assert pairs == Counter((n, at) for n in range(30) for at in range(1, length(n)))


@pytest.mark.parametrize("recipe", [sl.Rows(4), sl.Concat(16, 1)], ids=repr)
def test_lanes_hold_equal_contiguous_parts_of_a_source(write, recipe):
    def size(label):
        return 2 if label < 150 else 18

    folder, parts = write([70, 130], size), []
    for rank in range(4):
        loader = load(folder, recipe, sl.Steps(4, total=40, lanes=4), rank, 4)
        parts.append(sorted(set(indexes(loader))))
    assert [row for part in parts for row in part] == list(range(200))
    sizes = [sum(map(size, part)) if isinstance(recipe, sl.Concat) else len(part) for part in parts]
    assert max(sizes) - min(sizes) <= (18 if isinstance(recipe, sl.Concat) else 0)


def test_a_document_longer_than_a_lanes_share_leaves_no_lane_empty(write):
    folder = write([5], lambda n: 200 if n == 1 else 2)
    loader = load(folder, sl.Concat(8, 1), sl.Steps(4, total=30, lanes=4))
    assert set(indexes(loader)) == set(range(5))


def test_a_rank_opens_only_its_lanes_shards(write):
    folder = write([50] * 4, length)
    loader = load(folder, sl.Buckets(4), sl.Steps(4, total=99, lanes=4), 2, 4, window=1000)
    loader.seek(90)
    assert set(indexes(loader)) <= set(range(100, 150))
    assert loader.stats().cache_misses == 1


def draw(batch):
    return batch | {"draw": [random.random(), np.random.random()]}


@pytest.mark.parametrize("total", [None, pytest.param(5, marks=pytest.mark.extras)])
def test_random_transforms_draw_the_same_on_any_world_size_and_executor(data, total):
    def ranks(count, workers):
        source, steps = mix(data, a=1, b=1), sl.Steps(4, total=total, lanes=2)
        options = {"batch_transform": draw, "workers": workers, "window": 30}
        return [load(source, sl.Buckets(7, 2), steps, r, count, **options) for r in range(count)]

    batches = together(ranks(4, 0), 4)
    with ranks(1, (1, 1) if total else 0)[0] as one:
        assert listed(one) == batches
    assert len({batch["draw"][0] for batch in batches}) == len(batches)


def test_threads_give_the_stream_of_no_workers_and_its_copies_go_on(data):
    def make(weight, **options):
        steps = sl.Steps(4, total=30, lanes=2)
        return load(mix(data, a=1, b=weight), sl.Budget(48), steps, window=20, **options)

    expected = listed(make({0: 1, 5: 3}))
    with make(1, workers="auto") as first, make(3, workers="auto") as second:
        assert listed(islice(first, 20)) == expected[:20]
        second.load_state_dict(first.state_dict(), allow_changes=True)
        assert listed(islice(second, 8)) == expected[20:28]
        for twin in copy.copy(second), pickle.loads(pickle.dumps(second)), second:
            with twin:
                assert listed(twin) == expected[28:]
    assert listed(make({0: 1, 5: 3}).pipe) == expected


@pytest.mark.parametrize(
    ("recipe", "lanes", "least"),
    [(sl.Buckets(8), 1, 0.95), (sl.Buckets(8), 8, 0.85), (sl.Rows(8), 1, 0.95)],
    ids=repr,
)
def test_balance_gives_the_ranks_batches_of_like_size(large, recipe, lanes, least):
    def level(balance):
        loader = load(large[0], recipe, sl.Steps(8, lanes=lanes, balance=balance))
        sizes = np.reshape([batch["ids"].size for batch in loader], (-1, 8))
        assert abs(np.corrcoef(sizes.mean(axis=1), range(len(sizes)))[0, 1]) < 0.2
        return (sizes.mean(axis=1) / sizes.max(axis=1)).mean()

    assert level(True) > least > 0.7 > level(False)


@pytest.mark.parametrize(
    "recipe",
    [sl.Rows(16), sl.Buckets(16), sl.Budget(512), sl.Packed(256, 1), sl.Concat(128, 2)],
    ids=repr,
)
def test_token_shares_follow_the_weights_and_are_counted(large, recipe):
    sources = {"short": (large[0], 3), "long": (large[1], {0: 1, 100: 6})}
    loader = load(sl.Mix(sources, unit="tokens"), recipe, sl.Steps(4, total=200))
    tokens, rows = np.zeros((2, 2)), Counter()
    for number, batch in enumerate(loader):
        source, lengths = batch["_source"], batch.get("ids_length")
        if lengths is None:
            source, lengths = np.take_along_axis(source, batch["ids_segment"] - 1, 1), batch["ids"]
            source = source.clip(0)
        tokens[number // 400] += np.bincount(source.ravel(), lengths.ravel(), 2)
        rows.update(batch["_source"].ravel().tolist())
    assert tokens[:, 0] / tokens.sum(axis=1) == pytest.approx([3 / 4, 1 / 3], abs=0.02)
    stats = loader.stats()
    assert [own.tokens for own in stats.sources.values()] == tokens.sum(axis=0).tolist()
    assert sum(own.rows for own in stats.sources.values()) == stats.rows
    assert stats.sources["long"].passes == stats.sources["long"].rows / 20_000
    assert isinstance(recipe, sl.Concat) or stats.sources["long"].rows == rows[1]
    assert "long: " in str(stats)


@pytest.mark.parametrize("recipe", [sl.Rows(64), sl.Budget(2048)], ids=repr)
@pytest.mark.parametrize("steps", [None, sl.Steps(2)], ids=repr)
def test_an_epoch_of_a_named_mix_has_shares_in_tokens_too(large, recipe, steps):
    sources = sl.Mix({"short": (large[0], 1), "long": (large[1], 1)}, 20_000, unit="tokens")
    loader = load(sources, recipe, steps)
    tokens = sum(np.bincount(batch["_source"], batch["ids_length"], 2) for batch in loader)
    assert tokens[0] / tokens.sum() == pytest.approx(0.5, abs=0.02)
    assert [own.tokens for own in loader.stats().sources.values()] == tokens.tolist()


def test_source_comes_with_index_in_a_named_mix_whatever_the_transform_returns(data):
    options = {"transform": lambda row: {"x": row["label"]}}
    for batch in load(mix(data, a=1, b=0, c=1), sl.Rows(16, "pad"), None, **options):
        assert (batch["_source"] == np.where(batch["_index"] < 0, -1, batch["x"] // 1000)).all()
    assert "_source" not in next(iter(load(mix(data, a=1), 4, None, index=False)))
    assert "_source" not in next(iter(load(sl.Mix([(data["a"], 1)]), 4, None)))


def test_trace_names_the_file_and_row_of_everything_in_a_step(data):
    loader = load(mix(data, a=1, b=1), sl.Buckets(4, 2), sl.Steps(4, total=9, lanes=2), 1, 2)
    trace, state = loader.trace(7), loader.state_dict()
    assert list(trace) == ["batch", "source", "file", "row", "_index"]
    assert state["step"] == 0
    loader.seek(7)
    labels = np.array(
        [np.load(f)["label"][r] for f, r in zip(trace["file"], trace["row"], strict=True)]
    )
    for place, batch in zip([2, 3], loader, strict=False):
        assert labels[trace["batch"] == place].tolist() == batch["label"].tolist()
    assert trace["source"].tolist() == ["ab"[label // 1000] for label in labels]


def test_chosen_and_weighted_rows_have_steps_too(data):
    even = sl.Select(data["a"], lambda c: c["label"] % 2 == 0)
    heavy = sl.Weighted(data["b"], np.arange(31) % 3 * 0.7)
    source = sl.Mix({"even": (even, 1), "heavy": (heavy, {0: 1, 3: 2})}, unit="tokens")
    for recipe in sl.Rows(3), sl.Budget(48), sl.Concat(16, 2):
        steps = sl.Steps(4, total=20, lanes=2)
        ranks = [load(source, recipe, steps, rank, 2, window=12) for rank in range(2)]
        batches = listed(load(source, recipe, steps, window=12))
        assert together(ranks, 4) == batches
        assert ranks[0].trace(9)["_index"].tolist() == indexes(batches[36:40])
        allowed = {*range(0, 80, 2), *(80 + row for row in range(31) if row % 3)}
        assert set(indexes(batches)) == allowed


def test_a_total_is_one_stream_whose_loops_begin_at_a_step(data):
    whole = listed(load(data["b"], 4, sl.Steps(3, total=20)))
    assert {len(batch["label"]) for batch in whole} == {4}
    loader = load(data["b"], 4, sl.Steps(3, total=10))
    assert listed(islice(loader, 7)) == whole[:7]
    loader.set_epoch(3)
    assert listed(loader) == whole[6:30]
    assert (list(loader), len(loader), loader.epoch) == ([], 30, 0)
    loader.seek(9)
    assert listed(loader) == whole[27:30]


def test_a_far_seek_counts_no_windows_that_are_all_alike(data):
    for recipe in sl.Rows(4), sl.Buckets(4):
        loader = load(data["b"], recipe, sl.Steps(2, total=10**12))
        loader.seek(10**12 - 1)
        assert sum(1 for _ in loader) == 2


def test_a_state_from_the_middle_of_a_step_needs_its_world_size(data):
    def make(world_size):
        return load(data["a"], sl.Buckets(4), sl.Steps(6, total=4), 0, world_size)

    whole, loader, resumed = listed(make(2)), make(2), make(2)
    list(islice(loader, 4))
    resumed.load_state_dict(state := through_json(loader.state_dict()))
    assert listed(resumed) == whole[4:]
    with pytest.raises(sl.CheckpointError, match=r"middle of step 1 .* 2, not 3"):
        make(3).load_state_dict(state)


@pytest.mark.extras
def test_a_state_stays_small_after_ten_edits(data):
    state, rng = None, random.Random(0)
    for edit in range(11):
        sources = {f"source number {n}": (data["c"], rng.random()) for n in range(6 + edit)}
        loader = load(sl.Mix(sources), 4, sl.Steps(1, total=edit + 1))
        if state:
            loader.load_state_dict(state, allow_changes=True)
        assert len(list(loader)) == 1
        state = loader.state_dict()
    assert len(json.dumps(state)) < 4096


def test_changes_need_the_flag_and_some_are_refused_with_it(data, tmp_path):
    def restore(source, steps=sl.Steps(2, total=9), recipe=4, **options):  # noqa: B008
        (loader := load(source, recipe, steps)).load_state_dict(state, **options)
        return loader

    list(islice(first := load(mix(data, a=1, b=1), 4, sl.Steps(2, total=9)), 4))
    state = first.state_dict()
    for source, steps, cause in [
        (mix(data, a=1, b=2), sl.Steps(2, total=9), "'b' has another weight"),
        (mix(data, a=1, b={0: 1, 8: 2}), sl.Steps(2, total=9), "'b' has another weight"),
        (mix(data, a=1, b=1, c=0), sl.Steps(2, total=9), "'c' is new"),
        (mix(data, a=1, b=1), sl.Steps(2, total=10), "total: 9"),
    ]:
        with pytest.raises(sl.CheckpointError, match=f"{cause}.*allow_changes=True"):
            restore(source, steps)
        changed = restore(source, steps, allow_changes=True)
        load(source, 4, steps).load_state_dict(changed.state_dict())
    restore(mix(data | {"a": shutil.copytree(data["a"], tmp_path / "moved")}, a=1, b=1))
    for source, options, cause in [
        (mix(data, b=1, a=1), {}, "in their order"),
        (mix(data, a=1), {}, "weight of 0"),
        (mix(data | {"b": data["c"]}, a=1, b=1), {}, "'b' is other data"),
        (mix(data, "tokens", a=1, b=1), {}, "unit: 'rows'"),
        (mix(data, a=1, b=1), {"recipe": sl.Buckets(4)}, "from Rows"),
        (mix(data, a=1, b=1), {"steps": sl.Steps(2, total=9, lanes=2)}, "lanes: 1"),
        (mix(data, a=1, b=1), {"steps": sl.Steps(2)}, "total"),
        (mix(data, a=1, b=1), {"steps": None}, "with steps="),
    ]:
        with pytest.raises(sl.CheckpointError, match=cause):
            restore(source, allow_changes=True, **options)
    for state, cause in [  # noqa: B007
        (first.state_dict() | {"step": 3}, "damaged"),
        (load(mix(data, a=1, b=1), 4, None).state_dict(), "without steps="),
    ]:
        with pytest.raises(sl.CheckpointError, match=cause):
            restore(mix(data, a=1, b=1))
    state = load(mix(data, a=1, b=1), 4, sl.Steps(2)).state_dict()
    with pytest.raises(sl.CheckpointError, match="total="):
        restore(mix(data, a=1, b=2), sl.Steps(2), allow_changes=True)


def test_what_cannot_work_is_refused_with_the_fix(data):
    a, total = data["a"], sl.Steps(8, total=5, lanes=8)
    for call, cause in [
        (lambda: sl.Steps(12, lanes=5), "lane count of 4 or 6, or batches_per_step=10 or 15"),
        (lambda: load(a, 4, sl.Steps(8), 0, 3), "world size of 2 or 4, or batches_per_step=6 or 9"),
        (lambda: sl.Steps(0), "at least 1"),
        (lambda: load(a, 4, 8), r"sl\.Steps"),
        (lambda: load(a, 4, total, tail="uneven"), "uneven"),
        (lambda: list(load(mix(data, a=1, c=1), 4, total)), "'c' has 7 rows, fewer than the 8"),
        (lambda: list(load(a, 50, sl.Steps(8), tail="drop")), "2 batches.*leaves none"),
        (lambda: list(load(a, sl.Buckets(50, last="drop"), total)), "drops every row"),
        (lambda: load(a, 4, sl.Steps(8)).seek(1), "seek needs.*total="),
        (lambda: load(a, 4, None).trace(1), "trace needs.*total="),
        (lambda: load(a, 4, total).seek(6), "no step 6"),
        (lambda: load(a, 4, total).trace(5), "no step 5"),
        (lambda: load(mix(data, a={0: 1, 5: 2}), 4, sl.Steps(8)), "schedule.*total="),
        (lambda: load(mix(data, "tokens", a=1), 4, None, fields=["label"]), "which field"),
        (lambda: mix(data, a={0: 1, 5: 0}, b={6: 1}), "0 from step 5"),
        (lambda: mix(data, a={-1: 1}), "at least 0"),
        (lambda: mix(data, "words", a=1), "'rows' or 'tokens'"),
    ]:
        with pytest.raises(sl.ConfigError, match=cause):
            call()


def test_skipping_may_not_cost_a_step_even_on_one_rank(data):
    def make(bad):
        options = {"transform": lambda row: {"x": 1 // int(row["label"] not in bad)}}
        return load(data["a"], 4, sl.Steps(2), shuffle=False, on_error="skip", **options)

    assert len(indexes(make({1, 9}))) == 78
    loader = make({4, 5, 6, 7})
    assert len(list(loader)) == len(loader)
    assert (loader.stats().skipped_rows, loader.stats().repeated_rows) == (4, 4)


def test_rows_that_the_recipe_drops_are_counted_in_a_run_with_a_total(data):
    loader = load(data["b"], sl.Buckets(4, 1, last="drop"), sl.Steps(7, total=3))
    assert len(indexes(loader)) == 3 * 28
    assert loader.stats().dropped_rows == 3 * 3


def test_a_damaged_shard_is_skipped_alike_on_every_world_size(write):
    folder = write([60, 3, 60], length)
    damaged = folder / "s1.npz"
    damaged.write_bytes(damaged.read_bytes()[:100])

    def ranks(count):
        steps = sl.Steps(2, total=30)
        return [load(folder, 8, steps, rank, count, on_error="skip") for rank in range(count)]

    batches = together(ranks(2), 2)
    assert batches == together(ranks(1), 2)
    assert set(indexes(batches)) == {*range(60), *range(63, 123)}


def test_the_stream_that_checkpoints_of_version_2_stand_for_stays(data, in_grouped_order):
    source, found = mix(data, "tokens", a=2, b={0: 1, 3: 4}, c={5: 1}), []
    for recipe, lanes in zip(RECIPES, [1, 2] * 3, strict=True):
        for own, total in [(source, 9), (data["a"], None)]:
            loader = load(own, recipe, sl.Steps(2, total=total, lanes=lanes), window=30)
            found += indexes(in_grouped_order(loader))
    assert zlib.crc32(str(found).encode()) == 2766607775


@settings(max_examples=25)
@given(
    rows=st.integers(3000, 6000),
    recipe=st.sampled_from([sl.Rows(7), sl.Buckets(7), sl.Budget(100), sl.Packed(40, 2)]),
    case=st.sampled_from(["windows", "growth", "mix"]),
    change=st.integers(1, 100),
)
def test_no_row_comes_again_before_its_pass_is_nearly_over(rows, recipe, case, change):
    lengths = np.random.default_rng(rows).integers(1, 20, rows)
    source = data = {"ids": [np.ones(length, np.int8) for length in lengths]}
    steps = sl.Steps({0: 1, change: 2} if case == "growth" else 2, total=10**6)
    if case == "mix":
        other = {"ids": data["ids"][:2500]}
        source = sl.Mix([(data, {0: 2, change: 3}), (other, 1)])
    window = None if case == "growth" else 2000
    loader = sl.load(
        source, recipe, shuffle=True, steps=steps, window=window, index=True, workers=0
    )
    seen = []
    for batch in loader:
        seen += [row for row in batch["_index"].ravel().tolist() if 0 <= row < rows]
        if len(seen) >= rows:
            break
    slack = 2 * 7 if case != "mix" else rows // 20  # A mix rounds the end to some batches.
    assert len(set(seen[:rows])) >= rows - slack
