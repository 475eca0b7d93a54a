import numpy as np
import pytest

from shardloader.errors import ConfigError, DataError
from shardloader.outputs.output import Converter

pytestmark = pytest.mark.extras


@pytest.fixture
def torch():
    import torch

    return torch


def test_tensors_share_the_arrays_memory_and_the_rest_passes(torch):
    array = np.arange(4, dtype=np.int32)
    rest = {"text": ["a"], "none": None, "n": 3, "own": torch.ones(1), "words": np.array(["a"])}
    batch = Converter("torch")({"x": (array, np.float32(2)), **rest})
    assert batch["x"][0].data_ptr() == array.ctypes.data
    assert batch["x"][1].shape == ()
    assert batch["text"] == ["a"]
    assert all(batch[key] is rest[key] for key in ("none", "n", "own", "words"))


@pytest.mark.parametrize(
    ("stored", "wanted"), [("u2", "int32"), (">u4", "int64"), ("u8", "uint64")]
)
def test_unsigned_types_lose_nothing(torch, stored, wanted):
    top = np.iinfo(stored).max
    tensor = Converter("torch")(np.array([0, top], stored))
    assert (tensor.dtype, tensor.tolist()) == (getattr(torch, wanted), [0, top])


def test_widened_ids_can_be_embedded(torch):
    ids = Converter("torch")(np.array([[1, 2]], np.uint16))
    assert torch.nn.Embedding(3, 4)(ids).shape == (1, 2, 4)


def test_awkward_arrays_are_copied():
    grid = np.arange(6.0).reshape(2, 3)
    for array in (grid[::-1], grid.astype(">f8"), np.broadcast_to(grid, (2, 2, 3)), grid[:, :0]):
        assert Converter("torch")(array).tolist() == array.tolist()


@pytest.mark.parametrize("dtype", ["datetime64[s]", "i4,i4"])
def test_a_type_that_torch_lacks_is_refused_by_field(dtype):
    with pytest.raises(DataError, match=r"field 'meta\.when' is .* torch has no type"):
        Converter("torch")({"meta": {"when": np.zeros(1, dtype)}})


@pytest.mark.parametrize("device", ["cuda:99", "gpu", 1.5])
def test_a_device_that_is_not_there_is_refused_at_once(device):
    with pytest.raises(ConfigError, match="device="):
        Converter("torch", device=device)


def test_without_an_accelerator_pinning_falls_to_the_arena(torch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    converter = Converter("torch", pin_memory=True)
    assert (converter.pinning, converter.locks_arena) == ("mlock", True)
    assert converter(np.ones(2)).tolist() == [1, 1]
