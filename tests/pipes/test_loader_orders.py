"""A pipe's state says how its loaders shuffle, so those of release 0.2.0 keep their order."""

from itertools import islice

import numpy as np
import pytest

import shardloader as sl
from shardloader import CheckpointError, pipes
from shardloader.plan.position import digest


def loader(grouped=False):
    """With `grouped`, it has loaded the state that release 0.2.0 would have saved."""
    made = sl.load({"x": np.arange(400)}, 20, shuffle=True, window=100, workers=0)
    if grouped:
        state = {key: value for key, value in made.state_dict().items() if key != "check"}
        state["settings"]["shuffle"] = True
        made.load_state_dict({**state, "check": digest(state)})
    return made


def rows_of(batches):
    return [batch["x"].tolist() for batch in batches]


def as_version_2(state):
    ((key, (stages, captured)),) = (item for item in state.items() if item[0] != "version")
    return {"version": 2, key: (stages[:-1], captured)}  # It had no orders after the stages.


BUILDS = {
    "repeated": lambda pipe: pipe.repeat(3),
    "not begun": lambda pipe: pipes.concat(pipes.iterable([{"x": np.arange(2)}] * 5), pipe),
    "prefetched": lambda pipe: pipe.repeat(2).prefetch(2),
    "split": lambda pipe: pipe.split(3)[1],
}


@pytest.mark.parametrize("saved_as", [as_version_2, dict])
@pytest.mark.parametrize("taken", [0, 3])
@pytest.mark.parametrize("name", BUILDS)
def test_a_state_of_the_earlier_order_goes_on_in_it(name, taken, saved_as):
    old, new = (BUILDS[name](loader(grouped).pipe) for grouped in (True, False))
    whole, next_pass = rows_of(old.cursor(0)), rows_of(old.cursor(1))
    assert rows_of(new.cursor(0)) != whole
    with old.cursor(0) as first, new.cursor(0) as second:
        found = rows_of(islice(first, taken))
        second.load_state_dict(saved_as(first.state_dict()))
        assert found + rows_of(second) == whole
    assert rows_of(new.cursor(1)) == next_pass


def test_each_loader_of_a_pipe_has_its_own_order():
    old, new = (pipes.concat(loader(which).pipe, loader(not which).pipe) for which in (True, False))
    with iter(old) as first, iter(new) as second:
        second.load_state_dict(first.state_dict())
        assert rows_of(second) == rows_of(first)


def test_the_state_of_another_pipe_leaves_the_order_alone():
    pipe = loader().pipe.repeat(2)
    with iter(loader(grouped=True).pipe.repeat(3)) as other, iter(pipe) as cursor:
        with pytest.raises(CheckpointError, match="another pipe"):
            cursor.load_state_dict(other.state_dict())
        assert rows_of(cursor) == rows_of(loader().pipe.repeat(2))
