"""A resumed run keeps the rules that it began with."""

import numpy as np
import pytest

import shardloader as sl
from shardloader.plan.position import Rules, digest


@pytest.mark.parametrize(
    ("rules", "saved"),
    [
        (Rules(), False),
        (Rules(shuffled=True), True),
        (Rules(chunks=True), "unshuffled chunks"),
        (Rules(shuffled=True, fields=True, apart=True), "shuffled fields apart"),
        (Rules(True, ("blocks", "grouped"), carry=True), "blocks grouped carry"),
    ],
)
def test_rules_are_saved_as_words(rules, saved):
    assert rules.saved == saved and Rules.of(saved) == rules


@pytest.mark.parametrize("earlier", [False, True])
def test_named_fields_stay_out_of_the_batches_of_a_run_that_had_none(earlier):
    def load():
        data = {"ids": [np.arange(1 + row) for row in range(4)], "y": np.arange(4)}
        return sl.load(data, 2, fields=["ids", "y"], batch_transform=sl.CausalLM(), workers=0)

    state = {key: value for key, value in load().state_dict().items() if key != "check"}
    if earlier:
        state["settings"]["shuffle"] = False
    resumed = load()
    resumed.load_state_dict({**state, "check": digest(state)})
    assert ("y" in next(iter(resumed))) != earlier
