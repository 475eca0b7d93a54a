import collections
import pickle

import numpy as np
import pytest

from shardloader.batchify import Dict, List, NamedTuple, Pad, Stack, Tuple
from shardloader.batchify.structures import default_batchify
from shardloader.errors import ConfigError, DataError

Pair = collections.namedtuple("Pair", "ids label")
WIDE = np.array([1, 60_000], np.uint16)


def test_stack_keeps_or_sets_the_dtype():
    assert Stack()([[1, 2], [3, 4]]).tolist() == [[1, 2], [3, 4]]
    assert Stack()([np.float16(1), np.float16(2)]).dtype == np.float16
    assert Stack("float32")([1, 2]).dtype == np.float32
    assert Stack()([1, 2.5]).tolist() == [1, 2.5]
    assert Stack()(["a", "bc"]) == ["a", "bc"]


@pytest.mark.parametrize("fn", [Stack(), Pad()])
def test_a_batch_is_a_plain_new_array(fn):
    row = np.arange(6, dtype=">i4").reshape(2, 3).T
    row.flags.writeable = False
    batch = fn([row, row])
    assert batch.dtype == np.int32
    assert batch.flags.c_contiguous and batch.flags.writeable
    assert batch.tolist() == [row.tolist()] * 2


def test_pad_fills_to_the_longest_rounded_up():
    assert Pad(-1)([[1, 2], [], [3]]).tolist() == [[1, 2], [-1, -1], [3, -1]]
    assert Pad(round_to=4)([[1], [2] * 5]).shape == (2, 8)
    assert Pad(round_to=4)([[], []]).shape == (2, 0)
    assert Pad(None)([[1], []]).tolist() == [[1], [0]]


@pytest.mark.parametrize("axis", [1, -1])
def test_pad_along_another_axis(axis):
    batch = Pad(9, axis)([[[1], [2]], [[3, 4], [5, 6]]])
    assert batch.tolist() == [[[1, 9], [2, 9]], [[3, 4], [5, 6]]]


def test_empty_rows_do_not_decide_the_dtype_and_no_row_is_truncated():
    assert Pad()([[], np.array([]), np.array([1], np.int16)]).dtype == np.int16
    assert Pad()([[], np.ones((2, 3))]).shape == (2, 2, 3)
    assert Pad()([[1], [0.5, 2]]).tolist() == [[1, 0], [0.5, 2]]


def test_the_cast_comes_before_padding():
    assert Pad(-100, dtype="int32")([WIDE, WIDE[:1]]).tolist() == [[1, 60_000], [1, -100]]


@pytest.mark.parametrize(
    ("fn", "row", "name"),
    [
        (Pad(-100), WIDE, "data"),
        (Tuple(Stack(), Pad(-100)), (1, WIDE), "1"),
        (Dict({"labels": Pad(-100)}), {"labels": WIDE}, "labels"),
        (Dict({"x": NamedTuple(Pair, [Pad(-100), Stack()])}), {"x": Pair(WIDE, 1)}, "x.ids"),
    ],
)
def test_a_pad_value_that_the_dtype_cannot_hold_is_refused_by_field(fn, row, name):
    with pytest.raises(ConfigError, match=f"'{name}' is uint16.*-100"):
        fn([row])


def test_containers_keep_their_kind():
    rows = [Pair([1, 2], "a"), Pair([3], "b")]
    for fn, kind in [
        (Tuple(Pad(), List()), tuple),
        (Tuple([Pad(), sorted]), tuple),
        (NamedTuple(Pair, (Pad(), List())), Pair),
        (NamedTuple(Pair, {"label": List(), "ids": Pad()}), Pair),
    ]:
        batch = fn(rows)
        assert type(batch) is kind
        assert (batch[0].tolist(), batch[1]) == ([[1, 2], [3, 0]], ["a", "b"])


def test_dict_ignores_extra_keys_and_misses_missing_ones():
    fn = Dict({"a": List()})
    assert fn([{"a": 1, "b": 2}]) == {"a": [1]}
    with pytest.raises(KeyError, match="a"):
        fn([{"b": 2}])


def test_the_default_stacks_field_by_field():
    batch = default_batchify([(1, ("a", None), {"x": [1.0]}), (2, ("b", None), {"x": [2.0]})])
    assert type(batch) is list
    assert batch[0].tolist() == [1, 2]
    assert batch[1] == [["a", "b"], [None, None]]
    assert batch[2]["x"].shape == (2, 1)
    assert pickle.loads(pickle.dumps(default_batchify)) is default_batchify


def test_a_subclass_is_called_through_its_own_call():
    class Doubled(Stack):
        def __call__(self, data):
            return super().__call__(data) * 2

    assert Tuple(Doubled())([(1,), (2,)])[0].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tuple(), "at least one"),
        (lambda: Tuple(Pad(), 3), "function for field 1"),
        (lambda: Tuple([Pad()], Pad()), "function for field 0"),
        (lambda: Tuple(Pad, Stack()), r"write Pad\(\)"),
        (lambda: Dict([Pad()]), "dict of functions"),
        (lambda: Dict({"a": None}), "field 'a'"),
        (lambda: NamedTuple(tuple, [Pad()]), "named tuple class"),
        (lambda: NamedTuple(Pair, [Pad()]), "but got 1"),
        (lambda: NamedTuple(Pair, Pad()), "dict, list or tuple"),
        (lambda: NamedTuple(Pair, {"ids": Pad(), "x": Pad()}), "'x'"),
        (lambda: NamedTuple(Pair, [Pad(), 1]), "field 'label'"),
        (lambda: Pad(round_to=0), "round_to"),
        (lambda: Pad(axis="x"), "axis"),
        (lambda: Stack("int33"), "dtype"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("fn", "rows", "message"),
    [
        (Stack(), [[1], [1, 2]], r"row 1 .* shape \(2,\).*use Pad"),
        (Stack(), [], "at least one row"),
        (Stack("int8"), [300], "300"),
        (Pad(dtype="int8"), [[300]], "300"),
        (Pad(), [1, 2], "use Stack"),
        (Pad(), [np.ones((1, 2)), np.ones((1, 1))], "only axis 0 may differ"),
        (Tuple(Stack(), Stack()), [(1, 2), (1, 2, 3)], "row 1 .* has 3 fields"),
        (Tuple(Stack(), Stack()), [1], "is one int"),
        (NamedTuple(Pair, [Stack(), Stack()]), [(1, 2)], "is a tuple"),
    ],
)
def test_rows_that_do_not_fit_are_named(fn, rows, message):
    with pytest.raises(DataError, match=message):
        fn(rows)


def test_integers_on_both_sides_of_int64_stay_integers():
    assert Stack()([2**63 + 1, 1]).tolist() == [2**63 + 1, 1]
    assert Pad()([np.ones(1, np.uint64), [-(2**53) - 1]]).tolist() == [[1], [-(2**53) - 1]]
    with pytest.raises(DataError, match="int64 cannot hold"):
        Stack()([2**63 + 1, -1])


@pytest.mark.parametrize("odd", [None, "two"])
def test_numbers_are_not_turned_into_text_or_objects(odd):
    with pytest.raises(DataError, match=f"has numbers, but row 1 of the batch is {odd!r}"):
        Stack()([1, odd])
