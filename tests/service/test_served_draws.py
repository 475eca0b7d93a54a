"""In the service too, `random` and `np.random` differ unless a state is of an earlier release."""

import random

import numpy as np
import pytest

import shardloader as sl
from shardloader import pipes, service
from shardloader.plan.position import digest, with_order

pytestmark = pytest.mark.extras


@pytest.fixture
def agree():
    return lambda _: {"agree": np.array(random.random() == np.random.rand())}


@pytest.fixture
def through(cluster):
    return service.distribute("distributed_epoch", cluster.target)


def agreements(batches):
    return {bool(batch["agree"].all()) for batch in batches}


def test_a_pipe_that_has_no_seed(through, agree):
    assert agreements(through(pipes.iterable(range(4)).map(agree))) == {False}


@pytest.mark.parametrize("full_form", [False, True])
def test_a_loader_goes_on_with_the_draws_of_its_state(through, agree, full_form, tmp_path):
    loader = sl.load({"x": np.arange(4)}, 2, transform=agree, workers=0)
    if full_form:
        np.save(tmp_path / "x.npy", np.arange(4))
        arguments = f"{tmp_path}/*", "sequential", None, sl.Rows(2)
        loader = sl.DatasetLoader(*arguments, batchify_fn=agree, output="numpy")
    state = {key: value for key, value in loader.state_dict().items() if key != "check"}
    state["settings"] = with_order(state["settings"], False)
    remote = through(loader.pipe)
    assert agreements(remote) == {False}
    with remote.cursor() as cursor:
        cursor.load_state_dict({**state, "check": digest(state)})
        assert cursor.loader_state_dict()["settings"] == state["settings"]
        assert agreements(cursor) == {True}
