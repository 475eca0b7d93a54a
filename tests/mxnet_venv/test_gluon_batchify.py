import collections

import numpy as np

import shardloader.gluon.batchify as bf

Pair = collections.namedtuple("Pair", "ids label")


def test_stack_and_pad_follow_the_mode_and_keep_the_dtype(array_type):
    stacked = bf.Stack()([[1, 2], [3, 4]])
    padded = bf.Pad(val=-1, dtype="int32", round_to=2)([[1], [1, 2, 3]])
    assert type(stacked) is type(padded) is array_type
    assert (stacked.dtype, padded.dtype) == (np.int64, np.int32)
    assert padded.asnumpy().tolist() == [[1, -1, -1, -1], [1, 2, 3, -1]]


def test_rows_may_be_mxnet_arrays(array_type, mx):
    make = mx.nd.array if array_type is mx.nd.NDArray else mx.np.array
    assert bf.Pad()([make([1]), make([2, 3])]).asnumpy().tolist() == [[1, 0], [2, 3]]
    assert bf.Stack()([make([1]), make([2])]).dtype == np.float32


def test_containers_convert_what_stack_and_pad_make_and_nothing_else(array_type):
    rows = [Pair([1], np.ones(1)), Pair([2, 3], np.ones(2))]
    for batch in (
        bf.Tuple(bf.Pad(), bf.List())(rows),
        bf.Tuple([bf.Pad(), list])(rows),
        bf.NamedTuple(Pair, [bf.Pad(), bf.List()])(rows),
        tuple(bf.Dict({0: bf.Pad(), 1: bf.List()})(rows).values()),
    ):
        assert type(batch[0]) is array_type
        assert batch[1][1] is rows[1].label
    assert type(bf.NamedTuple(Pair, [bf.Pad(), bf.List()])(rows)) is Pair
