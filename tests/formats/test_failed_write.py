"""A shard that could not be written keeps its rows for the next try."""

import numpy as np
import pytest

import shardloader as sl


def test_held_rows_do_not_change_with_the_callers_array(tmp_path):
    values = np.arange(6)
    writer = sl.ShardWriter(tmp_path, shard_rows=4)
    (obstacle := tmp_path / "shard-00000.npz").mkdir()
    with pytest.raises(OSError):
        writer.write_batch({"x": values})
    obstacle.rmdir()
    values[:] = -1
    writer.close()
    (batch,) = sl.load(tmp_path, 8, shuffle=False, workers=0)
    assert batch["x"].tolist() == [0, 1, 2, 3]
