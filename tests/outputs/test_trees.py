import collections
import dataclasses
import types

import numpy as np

from shardloader.outputs.trees import map_leaves

Pair = collections.namedtuple("Pair", "ids label")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    ids: object
    size: object = dataclasses.field(init=False, default=None)


def named(tree):
    return map_leaves(lambda leaf, name: name, tree)


def test_leaves_are_named_by_their_path_and_text_passes():
    tree = {"a": [np.ones(1), (2, "text", b"raw")], "b": Pair(1, {"c": None})}
    assert named(tree) == {
        "a": ["a.0", ("a.1.0", "text", b"raw")],
        "b": ("b.ids", {"c": "b.label.c"}),
    }
    assert named(np.ones(1)) == "batch"


def test_containers_keep_their_types():
    for tree in [
        Pair(1, 2),
        collections.OrderedDict(a=1),
        collections.defaultdict(list, a=1),
        collections.UserDict(a=1),
        types.MappingProxyType({"a": 1}),
    ]:
        before = repr(tree)
        assert type(named(tree)) is type(tree)
        assert named(tree) != tree
        assert repr(tree) == before
    assert named(collections.defaultdict(list))["new"] == []


def test_a_frozen_dataclass_is_copied_field_by_field():
    record = Record(1)
    assert dataclasses.astuple(named(record)) == ("ids", "size")
    assert record.ids == 1
