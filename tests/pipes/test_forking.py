import gc
import itertools
import pickle

import cloudpickle
import dill
import numpy as np
import pytest

from shardloader import pipes
from shardloader.errors import DataError


def counted(n, read):
    return pipes.iterable(range(n)).map(lambda x: read.append(x) or x)


def test_children_share_one_pass():
    read = []
    a, b = counted(5, read).fork(2, buffer_size=5)
    assert list(a) == list(b) == read == [0, 1, 2, 3, 4]


def test_a_child_iterated_again_starts_a_new_pass_and_leaves_its_sibling():
    a, b = pipes.iterable(range(4)).fork(2)
    first, sibling = iter(a), iter(b)
    assert (next(first), next(first), next(sibling)) == (0, 1, 0)
    assert list(a) == [0, 1, 2, 3]
    assert (list(sibling), list(first)) == ([1, 2, 3], [2, 3])


def test_two_cursors_over_one_zip_are_independent():
    pipe = pipes.zip(*pipes.iterable(range(9)).fork(2, buffer_size=1))
    one, other = iter(pipe), iter(pipe)
    next(one)
    assert list(other) == [(i, i) for i in range(9)]
    assert list(one) == [(i, i) for i in range(1, 9)]


def test_overflow_names_the_lagging_child_and_loses_nothing():
    a, b, c = map(iter, pipes.iterable(range(5)).fork(3, buffer_size=2))
    assert [next(a), next(a), next(b)] == [0, 1, 0]
    for _ in range(2):
        with pytest.raises(pipes.BufferFullError, match=r"child 2 of iter.Fork\(3"):
            next(a)
    assert [next(b), next(c), next(c)] == [1, 0, 1]
    assert list(zip(a, b, c, strict=True)) == [(2, 2, 2), (3, 3, 3), (4, 4, 4)]


@pytest.mark.parametrize(
    "stage",
    [
        lambda p: p.map(int, 2, threads=True),
        lambda p: p.prefetch(5),
        lambda p: p.batch(4, list).unbatch(),
        lambda p: p.bucket(2, int, buffer_size=8).unbatch(),
        lambda p: p.shuffle(6),
        lambda p: p.flat_map(lambda x: [x]).take(50).convert(),
        lambda p: pipes.zip(pipes.iterable(range(20)), p).map(lambda pair: sum(pair) / 2),
        lambda p: pipes.mux(p, pipes.iterable([])),
    ],
)
def test_overflow_loses_nothing_in_later_stages(stage):
    a, b = pipes.iterable(range(20)).fork(2, buffer_size=3)
    cursor, lagging, seen, caught_up = iter(stage(a)), iter(b), [], []
    while True:
        try:
            seen.append(next(cursor))
        except pipes.BufferFullError:
            caught_up.append(next(lagging))
        except StopIteration:
            break
    assert caught_up
    assert sorted(seen) == caught_up + list(lagging) == list(range(20))


def test_reading_ahead_does_not_overflow():
    a, b = pipes.iterable(range(300)).fork(2, buffer_size=2)
    pipe = pipes.zip(a.prefetch(50), b.map(int, 2, threads=True))
    assert list(pipe) == [(i, i) for i in range(300)]


def test_the_bound_can_be_lifted_and_ends_with_a_cursor():
    a, b = pipes.iterable(range(3000)).fork(2, buffer_size=None)
    assert list(a) == list(b)
    a, b = pipes.iterable(range(30)).fork(2, buffer_size=2)
    next(iter(b))
    assert len(list(a)) == 30


def test_demux_routes_drops_and_overflows():
    low, high = pipes.iterable(range(9)).demux(2, lambda x: None if x == 1 else x > 3, 2)
    fast, slow = iter(high), iter(low)
    with pytest.raises(pipes.BufferFullError, match=r"child 0 of iter.Demux"):
        next(fast)
    assert next(slow) == 0
    assert (list(fast), list(slow)) == ([4, 5, 6, 7, 8], [2, 3])
    with pytest.raises(DataError, match="from 0 to 1, not -1"):
        list(pipes.iterable([-1]).demux(2, int)[0])


def test_an_error_reaches_every_child_of_a_fork():
    for child in pipes.iterable([1, 0, 2]).map(lambda x: 2 // x).fork(2):
        cursor = iter(child)
        assert next(cursor) == 2
        with pytest.raises(ZeroDivisionError):
            next(cursor)
        assert list(cursor) == [1]


@pytest.mark.parametrize("copy", [False, True])
def test_one_child_cannot_alter_what_another_sees(copy):
    element = {"array": np.zeros(2), "list": [[1]], "bytes": bytearray(b"a")}
    a, b = pipes.iterable([element]).fork(2, copy=copy)
    (mine,) = a
    mine["list"][0].append(2)
    mine["bytes"][0] = 0
    mine["new"] = 1
    if copy:
        mine["array"] += 1
    else:
        assert np.shares_memory(mine["array"], element["array"])
        with pytest.raises(ValueError, match="read-only"):
            mine["array"] += 1
    (theirs,) = b
    assert theirs.pop("array").tolist() == [0, 0]
    assert theirs == {"list": [[1]], "bytes": b"a"}


def children(kind):
    """Two children and their streams. Read apart, they would overflow."""
    source = pipes.iterable(range(24)).map(lambda x: x + 1)
    if kind == "fork":
        return source.fork(2, buffer_size=5), [list(range(1, 25))] * 2
    streams = [list(range(2, 25, 2)), list(range(1, 25, 2))]
    return source.demux(2, lambda x: x % 2, buffer_size=5), streams


def in_step(a, b):
    rows = list(itertools.zip_longest(a, b))
    return [[x for x in column if x is not None] for column in zip(*rows, strict=True)]


@pytest.mark.parametrize("how", [pickle, cloudpickle, dill, "state_dict"])
@pytest.mark.parametrize("moment", ["behind", "unstarted", "no cursor", "finished"])
@pytest.mark.parametrize("kind", ["fork", "demux"])
def test_children_are_restored_together(kind, moment, how):
    (a, b), streams = children(kind)
    first, second = iter(a), b if moment == "no cursor" else iter(b)
    shared = {"behind": 2, "finished": len(streams[0]) - 2}.get(moment, 0)
    for _ in range(shared):
        next(first), next(second)
    ahead = len(list(itertools.islice(first, 3)))
    if how == "state_dict":
        (a2, b2), _ = children(kind)
        copies = [iter(a2), b2]
        copies[0].load_state_dict(first.state_dict())
        if second is not b:
            copies[1] = iter(b2)
            copies[1].load_state_dict(second.state_dict())
    else:
        copies = how.loads(how.dumps((first, second)))
    expected = [streams[0][shared + ahead :], streams[1][shared:]]
    assert in_step(*copies) == in_step(first, second) == expected


def test_children_saved_at_different_moments_are_each_exact():
    (a, b), streams = children("fork")
    first, second = iter(a), iter(b)
    next(first)
    early = first.state_dict()
    list(itertools.islice(second, 4))
    late = second.state_dict()
    first.load_state_dict(early)
    second.load_state_dict(late)
    assert in_step(first, second) == [streams[0][1:], streams[1][4:]]


def test_the_input_is_closed_with_the_last_child():
    closed = []

    def source():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    children = pipes.iterable(source).fork(2)
    a, b = map(iter, children)
    next(a)
    a.close()
    assert (next(b), next(b), closed) == (0, 1, [])
    del b
    gc.collect()
    assert closed


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("peeked", [0, 1])
@pytest.mark.parametrize("join", [zip, pipes.zip])
@pytest.mark.parametrize("kind", ["fork", "demux"])
def test_a_peek_at_one_child_does_not_part_it_from_its_sibling(kind, join, peeked, kept):
    pair, streams = children(kind)
    peek = iter(pair[peeked])
    next(peek)
    if not kept:
        del peek
    for _ in range(2):
        assert list(join(*pair)) == list(zip(*streams, strict=True))


def test_a_child_that_followed_its_sibling_to_a_new_pass_is_restored():
    pair, streams = children("fork")
    next(iter(pair[1]))
    cursor = iter(pipes.zip(*pair))
    next(cursor)
    assert list(pickle.loads(pickle.dumps(cursor))) == list(zip(*streams, strict=True))[1:]
