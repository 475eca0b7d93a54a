import dataclasses

import numpy as np
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras


@pytest.fixture
def rows(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(40, dtype=np.uint16))
    return tmp_path / "rows.npy"


@pytest.mark.parametrize("output", ["torch", "jax"])
def test_copying_ahead_changes_neither_the_batches_nor_the_position(rows, output):
    with (
        sl.load(rows, 4, shuffle=True, workers=0) as plain,
        sl.load(rows, 4, shuffle=True, output=output, device="cpu") as ahead,
    ):
        for _ in range(2):
            for expected, batch in zip(plain, ahead, strict=True):
                assert batch["data"].tolist() == expected["data"].tolist()
                assert ahead.state_dict() == plain.state_dict()
        first = next(iter(ahead))["data"].tolist()
        assert next(iter(ahead))["data"].tolist() == first


def test_a_dataclass_from_a_worker_keeps_its_type(rows):
    import torch

    @dataclasses.dataclass
    class Batch:
        ids: object
        note: str

    options = {"workers": (1, 1), "output": "torch", "device": "meta"}
    with sl.load(rows, 4, batch_transform=lambda b: Batch(b["data"], "hi"), **options) as loader:
        batch = next(iter(loader))
    assert type(batch) is Batch
    assert (batch.ids.dtype, batch.ids.is_meta, batch.note) == (torch.int32, True, "hi")


@pytest.mark.parametrize("output", ["torch", "jax"])
def test_large_batches_outlive_the_arenas_reuse_and_the_loader(tmp_path, output):
    images = np.arange(24 * 100_000, dtype=np.float32).reshape(24, -1)
    np.save(tmp_path / "images.npy", images)
    with sl.load(tmp_path, 2, workers=(1, 1), output=output) as loader:
        kept = [batch["data"] for batch in loader][::3]
        for _ in range(2):
            assert sum(1 for _ in loader) == 12
    assert np.array_equal(np.stack(kept), images.reshape(12, 2, -1)[::3])
