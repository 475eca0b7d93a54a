"""With `skip` and no saved lengths, a resume gives the rest of the rows, or is refused."""

import numpy as np
import pytest

import shardloader as sl


@pytest.fixture
def shards(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 30, 400)
    with sl.ShardWriter(tmp_path, ragged=["ids"], shard_rows=100) as writer:
        writer.write_batch({"ids": [np.arange(length) for length in lengths]})
    (tmp_path / "manifest.lengths").unlink()
    return tmp_path


def rows_of(batches):
    return [batch["_index"].tolist() for batch in batches]


@pytest.mark.parametrize("steps", [None, sl.Steps(2, total=20)])
@pytest.mark.parametrize(("then", "now"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_shard_that_is_bad_only_before_or_after_the_checkpoint_is_refused(
    shards, steps, then, now
):
    path = sorted(shards.glob("*.npz"))[1]
    whole = path.read_bytes()

    def load(bad):
        path.write_bytes(bytes(len(whole)) if bad else whole)
        options = {"shuffle": True, "on_error": "skip", "index": True, "workers": 0}
        return sl.load(shards, sl.Buckets(8), steps=steps, **options)

    with load(then) as loader:
        batches = iter(loader)
        for _ in range(6):
            next(batches)
        state, rest = loader.state_dict(), rows_of(batches)
    with load(now) as resumed:
        if then == now:
            resumed.load_state_dict(state)
            assert rows_of(resumed) == rest
        else:
            with pytest.raises(sl.CheckpointError, match=f"{path.name}.* not both times"):
                resumed.load_state_dict(state)
