"""States in the released layouts, stored by torch.distributed.checkpoint."""

import json
from pathlib import Path

import pytest

import shardloader as sl
from shardloader import pipes

FORMAT_1 = Path(__file__).parents[1] / "loader" / "format_1"
pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:torch.distributed is")]


def test_a_loaders_state_loads_into_the_keys_of_todays(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = json.loads((FORMAT_1 / "checkpoints.json").read_text())["rows"]["state"]
    dcp.save({"loader": state}, checkpoint_id=tmp_path)
    loader = sl.load(FORMAT_1 / "shards", 4, shuffle=True, seed=7, window=50, workers=0)
    assert len(loader.state_dict()["data"]["names and sizes"].split()) == 3  # it has checksums
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    assert (loader.epoch, loader.state_dict()["splits"]) == (1, [[2, 3]])


def test_a_cursors_state_loads_after_the_conversion_that_the_docs_give(tmp_path):
    import torch.distributed.checkpoint as dcp

    def as_version_1(cursor):
        stages, saved = cursor.state_dict().popitem()[1]
        return {"version": 1, "stages": stages, "cursor": saved}

    pipe = pipes.iterable(range(9)).map(str)
    next(cursor := iter(pipe))
    dcp.save({"pipe": as_version_1(cursor)}, checkpoint_id=tmp_path)
    state = as_version_1(resumed := iter(pipe))
    dcp.load({"pipe": state}, checkpoint_id=tmp_path)
    resumed.load_state_dict(state)
    assert list(resumed) == list("12345678")
