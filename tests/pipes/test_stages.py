import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardloader as sl
from shardloader import pipes
from shardloader.errors import ConfigError, DataError
from shardloader.samplers import FixedBucketSampler, RandomSampler
from shardloader.testing import check_pipe


def numbers(n):
    return pipes.iterable(range(n))


def test_public_names():
    assert sorted(pipes.__all__) == [
        *("ArraySpec", "BufferFullError", "Cursor", "Graph", "IterPipe", "MapPipe"),
        *("chunks", "concat", "iterable", "mux", "sequence", "traverse", "zip"),
    ]


# Each is a stage, and what it does to a list.
STEPS = [
    (lambda p: p.map(lambda x: x + 1), lambda xs: [x + 1 for x in xs]),
    (lambda p: p.filter(lambda x: x % 3), lambda xs: [x for x in xs if x % 3]),
    (
        lambda p: p.flat_map(lambda x: range(x % 3)),
        lambda xs: [y for x in xs for y in range(x % 3)],
    ),
    (lambda p: p.take(4), lambda xs: xs[:4]),
    (lambda p: p.repeat(2), lambda xs: xs * 2),
    (lambda p: p.shard(3, 1), lambda xs: xs[1::3]),
    (lambda p: p.prefetch(), lambda xs: xs),
    (lambda p: p.batch(2, list, True).unbatch(), lambda xs: xs[: len(xs) // 2 * 2]),
    (lambda p: p.batch(3, sum), lambda xs: [sum(xs[i : i + 3]) for i in range(0, len(xs), 3)]),
    (lambda p: pipes.concat(p, p), lambda xs: xs * 2),
    (lambda p: pipes.mux(*p.fork(2)), lambda xs: [x for x in xs for _ in "ab"]),
    (lambda p: pipes.zip(p, p).map(sum), lambda xs: [2 * x for x in xs]),
]


@settings(max_examples=60)
@given(st.integers(0, 9), st.lists(st.sampled_from(STEPS), max_size=4))
def test_any_chain_matches_lists_and_restores(n, steps):
    pipe, expected = numbers(n), list(range(n))
    for stage, model in steps:
        pipe, expected = stage(pipe), model(expected)
    assert list(pipe) == expected
    check_pipe(pipe, steps=8)


def test_shuffle_gives_each_element_once_in_an_order_of_seed_and_pass():
    pipe = numbers(3000).shuffle(50, seed=1)
    first, second = list(pipe), list(pipe.cursor(1))
    assert sorted(first) == sorted(second) == list(range(3000))
    assert (first, second) == (list(pipe.cursor(0)), list(pipe))
    assert first not in (second, sorted(first), list(numbers(3000).shuffle(50, seed=2)))
    assert list(pipe.repeat(2)) == first + second
    cursor = pipe.cursor()
    list(itertools.islice(cursor, 1500))
    resumed = iter(pipe)
    resumed.load_state_dict(cursor.state_dict())
    assert list(resumed) == first[1500:]


def test_a_full_buffer_shuffles_evenly():
    orders = collections.Counter(map(tuple, numbers(3).shuffle(3).repeat(600).batch(3, list)))
    assert len(orders) == 6
    assert min(orders.values()) > 65


def test_nested_repeats_never_reuse_an_order():
    passes = numbers(20).shuffle(20).repeat(2).repeat(3).batch(20, tuple)
    assert len(set(passes)) == 6


def test_batches_keep_the_structure_of_rows():
    rows = [{"x": np.full(2, i), "pair": (i, f"t{i}")} for i in range(3)]
    batches = pipes.iterable(rows).batch(2)
    first, last = batches
    assert first["x"].tolist() == [[0, 0], [1, 1]]
    assert last["pair"][1] == ["t2"]
    assert [row["pair"] for row in batches.unbatch()] == [row["pair"] for row in rows]


def test_unbatch_names_what_is_not_a_batch():
    with pytest.raises(DataError, match="{'a': 1, 'b': 2}"):
        list(pipes.iterable([{"a": [1], "b": [1, 2]}]).unbatch())
    with pytest.raises(DataError, match="not 'text'"):
        list(pipes.iterable(["text"]).unbatch())


def test_bucket_groups_like_lengths_and_leaves_one_short_batch():
    rows = ["x" * (i * 37 % 50) for i in range(203)]
    pipe = pipes.iterable(rows).bucket(4, buffer_size=101)
    batches = list(pipe)
    assert sorted(row for batch in batches for row in batch) == sorted(rows)
    assert len(batches) == len(pipe) == 51
    assert all(len(batch[-1]) - len(batch[0]) <= 1 for batch in batches[:50])
    assert batches != list(pipe.cursor(1))
    assert {len(batch) for batch in pipes.iterable(rows).bucket(4, drop_last=True)} == {4}


def test_zip_keeps_nesting_and_ends_with_the_shortest():
    point = collections.namedtuple("point", "x y")
    pipe = pipes.zip({"a": point(numbers(2), numbers(5)), "b": pipes.sequence("xyz")})
    assert list(pipe) == [{"a": (0, 0), "b": "x"}, {"a": (1, 1), "b": "y"}]
    assert next(iter(pipe))["a"].y == 0
    assert len(pipe) == 2


@pytest.mark.parametrize("lengths", [(2, 3), (3, 2)])
def test_strict_zip_refuses_unequal_lengths(lengths):
    assert len(list(pipes.zip(numbers(2), numbers(2), strict=True))) == 2
    with pytest.raises(DataError, match=f"input {lengths.index(2)} of the zip ended"):
        list(pipes.zip(*map(numbers, lengths), strict=True))


def test_mux_loses_nothing():
    assert list(pipes.mux(numbers(1), pipes.iterable("abc"))) == [0, "a", "b", "c"]


def test_len_is_right_or_raises():
    assert len(numbers(3).repeat().map(str).batch(2).take(10)) == 10
    assert len(numbers(3).repeat(0)) == 0
    unsized = pipes.iterable(itertools.count)
    for pipe in (
        unsized.take(3),
        numbers(3).repeat(),
        numbers(0).repeat().take(3),
        numbers(3).filter(bool).batch(2),
        numbers(3).repeat().filter(bool).take(2),
        numbers(3).demux(2, bool)[0],
        pipes.zip(numbers(3), unsized),
    ):
        with pytest.raises(TypeError):
            len(pipe)
        assert pipe


def test_take_reads_no_more_than_it_gives():
    read = []
    assert list(pipes.iterable(itertools.count).map(read.append).take(3)) == [None] * 3
    assert read == [0, 1, 2]


def test_a_live_generator_is_read_once():
    pipe = pipes.iterable(x for x in range(3))
    assert list(pipe) == [0, 1, 2]
    with pytest.raises(ConfigError, match="only once"):
        list(pipe)


def test_a_map_pipe_takes_any_index():
    grid = pipes.sequence({(0, 1): "a", "key": "b"}).map(str.upper)
    assert (grid[0, 1], grid["key"], len(grid), list(grid)) == ("A", "B", 2, ["A", "B"])
    assert list(grid.to_iter(["key", (0, 1)])) == ["B", "A"]
    assert grid.batch(2, list)[-1] == ["A", "B"]
    with pytest.raises(IndexError):
        grid.batch(2)[1]


def test_to_map_reads_once_and_refuses_equal_keys():
    read = []
    table = numbers(3).map(lambda x: read.append(x) or x).to_map(str)
    assert read == []
    assert (table["2"], len(table), read) == (2, 3, [0, 1, 2])
    with pytest.raises(DataError, match="element 2 has the key 0"):
        numbers(3).to_map(lambda x: x % 2)[0]


def test_whole_batches_are_read_in_one_call():
    calls = []

    class Rows(list):
        def __getitems__(self, indices):
            calls.append(indices)
            return [self[i] for i in indices]

    pipe = pipes.sequence(Rows("abcd")).map(str.upper)
    assert list(pipe.batch(3, list)) == [["A", "B", "C"], ["D"]]
    assert calls == [[0, 1, 2], [3]]
    sampled = list(pipe.to_iter(FixedBucketSampler([1, 1, 1, 1], 2, num_buckets=1)))
    assert sorted(map(sorted, sampled)) == [["A", "B"], ["C", "D"]]
    assert len(calls) == 4


def test_to_iter_takes_any_sampler():
    letters = pipes.sequence("abcdefgh")
    shuffled = letters.to_iter(RandomSampler(8))
    assert list(shuffled) == list(shuffled.cursor(0)) != list(shuffled)
    assert list(letters.to_iter(itertools.cycle([0, 1])).take(3)) == ["a", "b", "a"]

    class Unrepeatable:
        def __len__(self):
            return 8

        def __iter__(self):
            return iter(np.random.default_rng().permutation(8))

    pipe = letters.to_iter(Unrepeatable())
    cursor, resumed = iter(pipe), iter(pipe)
    next(cursor)
    resumed.load_state_dict(cursor.state_dict())
    assert list(resumed) == list(cursor)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: pipes.iterable(3), "expected an iterable"),
        (lambda p: pipes.sequence(iter([])), "lacks __getitem__"),
        (lambda p: pipes.zip({"a": p, "b": range(3)}), "expected a pipe"),
        (lambda p: pipes.concat(), "at least one"),
        (lambda p: p.map(3), "must be a function"),
        (lambda p: p.map(str, workers="many"), "number of workers"),
        (lambda p: p.map(str, 2, True, seed=1), "threads share"),
        (lambda p: p.map(str, timeout=1), "needs worker processes"),
        (lambda p: p.map(str, 1, timeout=0), "positive"),
        (lambda p: p.shuffle(0), "buffer_size must be at least 1"),
        (lambda p: p.batch(1.5), "size must be an integer"),
        (lambda p: p.bucket(4, buffer_size=3), "must hold a batch"),
        (lambda p: p.take(-1), "at least 0"),
        (lambda p: p.shard(2, 2), "below num_parts"),
        (lambda p: p.fork(2, buffer_size=0), "buffer_size"),
        (lambda p: p.convert("tensorflow"), "output must be"),
        (lambda p: p.with_spec({"a": int}), "made of dicts, tuples and ArraySpec"),
    ],
)
def test_bad_arguments_are_refused_at_once(build, message):
    with pytest.raises(ConfigError, match=message):
        build(numbers(3))


SPLITTABLE = {
    "chain": numbers(23).map(str).prefetch().batch(2, tuple, drop_last=True),
    "filtered": numbers(23).filter(lambda x: x % 3).shuffle(4),
    "zip": pipes.zip({"a": (numbers(9), numbers(9)), "b": pipes.sequence(range(9))}),
    "concat": pipes.concat(numbers(5), pipes.iterable("abcdef")),
    "repeat": pipes.sequence(range(9)).to_iter(RandomSampler(9, True)).repeat(2),
}
WHOLE = {
    "take": numbers(20).take(7),
    "endless": numbers(3).repeat().take(9),
    "uneven zip": pipes.zip(numbers(9), numbers(20)),
    "drop_last": numbers(23).filter(lambda x: x % 3).batch(4, tuple, drop_last=True),
    "fork": pipes.concat(*numbers(9).fork(2)),
}


@pytest.mark.parametrize("epoch", [0, 3])
@pytest.mark.parametrize("name", [*SPLITTABLE, *WHOLE])
def test_splits_give_each_element_of_a_pass_once(name, epoch):
    pipe = {**SPLITTABLE, **WHOLE}[name]
    splits = pipe.split(4, epoch)
    assert 1 < len(splits) <= 4 if name in SPLITTABLE else splits == [pipe]
    pieces = [element for split in splits for element in split.cursor(epoch)]
    assert sorted(pieces, key=repr) == sorted(pipe.cursor(epoch), key=repr)
    check_pipe(splits[-1])


def test_splits_draw_different_numbers():
    splits = numbers(8).map(lambda x: np.random.rand(), seed=0).split(4)
    assert len({draw for split in splits for draw in split}) == 8


def test_unbatch_takes_the_full_forms_list_for_fields(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.arange(4), y=-np.arange(4))
    rows = [(n, -n) for n in range(4)]
    pipe = sl.DatasetLoader(path, "sequential", batch_sampler_fn=sl.Rows(2)).pipe
    assert list(pipe.unbatch()) == sorted(pipe.shuffle(2).prefetch().unbatch()) == rows
    assert list(pipe.map(tuple).unbatch()) == list(pipe.unbatch().batch(2, list).unbatch()) == rows
    with pytest.raises(ConfigError, match=r"map\(tuple\).*flat_map\(list\)"):
        list(pipe.map(lambda batch: batch).unbatch())
    devices = sl.DatasetLoader(path, "sequential", batch_sampler_fn=lambda _: [[[0, 1], [2, 3]]])
    assert [x.tolist() for x, _ in devices.pipe.unbatch()] == [[0, 1], [2, 3]]


def test_unbatch_takes_other_lists_for_rows_unless_they_look_like_fields():
    assert np.array_equal(list(pipes.iterable([list(np.eye(2))]).unbatch()), np.eye(2))
    with pytest.raises(ConfigError, match="2 fields"):
        list(pipes.iterable([[np.eye(3), np.arange(3)]]).unbatch())


@pytest.mark.extras
def test_unbatch_gives_the_rows_of_a_torch_loader():
    from torch.utils.data import DataLoader

    for rows in [(n, f"t{n}") for n in range(3)], [{"a": (1, 2), "b": "t"}] * 3, list("abc"):
        for collate_fn in None, list:
            loader = DataLoader(rows, 2, collate_fn=collate_fn)
            assert list(pipes.iterable(loader).unbatch()) == rows
