import itertools
import random

import numpy as np
import pytest

from shardloader import pipes
from shardloader.errors import DataError
from shardloader.pipes import ArraySpec
from shardloader.pipes.spec import check_spec


def test_structure_dtypes_and_varying_sizes_are_inferred():
    pipe = pipes.iterable(itertools.count).map(
        lambda i: {"x": np.ones((i, 3), "f4"), "y": (i, "t" * i, [b"a", b"b"]), "z": i or None}
    )
    assert pipe.element_spec == {
        "x": ArraySpec("float32", (None, 3)),
        "y": (ArraySpec("int64"), ArraySpec(str), ArraySpec(bytes, (2,))),
        "z": ArraySpec(None),
    }
    assert pipes.sequence(np.zeros((4, 2), "u1")).element_spec == ArraySpec("uint8", (2,))
    assert pipes.iterable([]).element_spec == ArraySpec(None, None)


def test_a_short_last_batch_is_foreseen():
    numbers = pipes.iterable(range(1001))
    assert numbers.batch(2).map(np.negative).element_spec.shape == (None,)
    assert numbers.batch(2, drop_last=True).element_spec.shape == (2,)


def test_inference_disturbs_no_iteration():
    a, b = pipes.iterable(x for x in range(200)).fork(2, buffer_size=1)
    first = iter(a)
    assert next(first) == 0
    assert b.element_spec == a.shuffle(5).element_spec == ArraySpec(int)
    assert list(zip(b, first, strict=False)) == [(i, i + 1) for i in range(199)]


def test_inference_leaves_data_and_generators_alone():
    rows, before = [[], []], random.getstate()
    for source in (pipes.iterable(rows), pipes.sequence(rows).to_iter()):
        pipe = source.map(lambda row: row.append(random.random()) or row)
        assert pipe.element_spec == ArraySpec(float, (1,))
    assert (rows, random.getstate()) == ([[], []], before)


def test_a_declared_spec_needs_no_reading():
    class Unreadable(pipes.IterPipe):
        def __init__(self):
            self.element_spec = ArraySpec(str)

    spec = {"x": ArraySpec("int32", (None,))}
    declared = Unreadable().map(str).with_spec(spec).shuffle(2).fork(2)[0].repeat()
    assert pipes.zip(declared, Unreadable()).element_spec == (spec, ArraySpec(str))


def test_a_wrong_spec_names_the_path():
    spec = {"a": (ArraySpec(int), ArraySpec(float, (None,)))}
    rows = [{"a": (1, np.ones(3))}, {"a": (1, [])}, {"a": (1, np.ones((3, 2)))}]
    message = r"element\['a'\]\[1\]: expected ArraySpec\('float64', \(None,\)\), got .*\(3, 2\)"
    cursor = iter(pipes.iterable(rows).with_spec(spec))
    next(cursor), next(cursor)
    with pytest.raises(DataError, match=message):
        next(cursor)
    with pytest.raises(DataError, match=message):
        check_spec(spec, pipes.iterable(rows[2:]).element_spec)
    with pytest.raises(DataError, match=r"element: expected \{'a'.*got \{'b'"):
        list(pipes.iterable([{"b": 1}]).with_spec(spec))
