import contextlib
import pickle
import threading
import types

import numpy as np
import pytest

import shardloader as sl
from shardloader.errors import ConfigError, DataError
from shardloader.outputs import Converter, current_device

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


def test_a_device_copy_runs_ahead_and_its_error_waits_for_its_batch(torch):
    converter = pickle.loads(pickle.dumps(Converter("torch", device="meta")))
    assert converter.ahead
    good = converter.start([np.ones(2), torch.ones(3)])
    bad = converter.start(np.zeros(1, "datetime64[s]"))
    converter.close()
    assert not any("shardloader-output" in thread.name for thread in threading.enumerate())
    assert [tensor.device.type for tensor in good()] == ["meta", "meta"]
    with pytest.raises(DataError):
        bad()
    assert converter(np.ones(2)).is_meta
    converter.close()


@pytest.mark.parametrize("device", ["cuda:99", "gpu", 1.5])
def test_a_device_that_is_not_there_is_refused_at_once(device):
    with pytest.raises(ConfigError, match="device="):
        Converter("torch", device=device)


def test_without_an_accelerator_pinning_falls_to_the_arena(torch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    converter = Converter("torch", pin_memory=True)
    assert (converter.pinning, converter.locks_arena, converter.ahead) == ("mlock", True, False)
    assert converter(np.ones(2)).tolist() == [1, 1]


@pytest.fixture
def cuda_calls(torch, monkeypatch):
    """A stand-in for four GPUs, of which the trainer uses number 2. It shows order, not effect."""
    calls, trainer = [], threading.current_thread()

    def note(what, result=None):
        calls.append((what, "trainer" if threading.current_thread() is trainer else "helper"))
        return result

    class OnGpu(torch.Tensor):
        device = torch.device("cuda")

        def record_stream(self, stream):
            note(f"record {stream}")

    def stream(index):
        device = torch.device("cuda", index)
        return types.SimpleNamespace(device=device, synchronize=lambda: note("wait"))

    def to(tensor, device, non_blocking):
        return note(f"copy non_blocking={non_blocking}", tensor.as_subclass(OnGpu))

    for name, fake in {
        "is_available": lambda: True,
        "device_count": lambda: 4,
        "current_device": lambda: 2 if threading.current_thread() is trainer else 0,
        "set_device": lambda index: note(f"device {index}"),
        "Stream": stream,
        "stream": lambda s: note(f"side stream {s.device.index}", contextlib.nullcontext()),
        "current_stream": lambda index: f"stream {index}",
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: note("pin", tensor))
    monkeypatch.setattr(torch.Tensor, "to", to)
    yield calls
    current_device.in_use.clear()


def test_pinning_is_off_the_trainers_thread_and_on_its_device(cuda_calls):
    converter = Converter("torch", pin_memory=True)
    assert (converter.pinning, converter.locks_arena, converter.ahead) == ("framework", False, True)
    converter(np.ones(2))
    converter.close()
    assert cuda_calls == [("device 2", "helper"), ("pin", "helper")]


@pytest.mark.parametrize(("device", "index"), [("cuda", 2), ("cuda:3", 3)])
def test_a_copy_ends_before_the_trainer_gets_it(cuda_calls, device, index):
    converter = Converter("torch", pin_memory=True, device=device)
    converter({"x": np.ones(2)})
    converter.close()
    steps = [f"device {index}", f"side stream {index}", "pin", "copy non_blocking=True", "wait"]
    assert cuda_calls == [*((s, "helper") for s in steps), (f"record stream {index}", "trainer")]


@pytest.mark.parametrize("stage", ["loader", "convert"])
def test_prefetch_uses_the_iterating_threads_device(cuda_calls, tmp_path, stage):
    np.save(path := tmp_path / "rows.npy", np.arange(8))
    how = {"pin_memory": True, "device": "cuda"}
    with sl.load(path, 4, **({"output": "torch", **how} if stage == "loader" else {})) as loader:
        pipe = loader.pipe if stage == "loader" else loader.pipe.convert("torch", **how)
        assert len(list(pipe.prefetch(1).prefetch(1))) == 2
    named = {what for what, _ in cuda_calls if what[-1].isdigit()}
    assert named == {"device 2", "side stream 2", "record stream 2"}
