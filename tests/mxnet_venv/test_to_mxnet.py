import gc
import pickle
import weakref

import numpy as np
import pytest

from shardloader.errors import ConfigError, DataError
from shardloader.outputs.output import Converter


def test_an_array_is_shared_stays_writable_and_lives_as_long_as_its_twin(array_type, mx):
    array = np.zeros(4, np.float32)
    alive = weakref.ref(array)
    result = Converter("mxnet")(array)
    assert type(result) is array_type
    array[0] = 7
    del array
    gc.collect()
    assert alive() is not None
    assert result.asnumpy().tolist() == [7, 0, 0, 0]
    del result
    mx.nd.waitall()
    assert alive() is None


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        *((name, name) for name in ("bool", "int8", "uint8", "int64", "float16", "float64")),
        *[("i2", "i4"), ("u2", "i4"), ("u4", "i8"), ("u8", "i8"), (">i4", "i4")],
    ],
)
@pytest.mark.parametrize("shape", [(2, 2), (), (2, 0)])
def test_every_number_type_arrives_whole(array_type, stored, wanted, shape):
    array = np.full(shape, 2**62 - 1).astype(stored if stored != "float16" else "u1").astype(stored)
    result = Converter("mxnet")(array)
    assert type(result) is array_type
    assert (result.asnumpy().dtype, result.asnumpy().tolist()) == (wanted, array.tolist())


@pytest.mark.parametrize("array", [np.array([2**63], np.uint64), np.array([1j])])
def test_what_mxnet_cannot_hold_is_refused_by_field(mx, array):
    with pytest.raises(DataError, match=f"field 'x' is {array.dtype}.*MXNet"):
        Converter("mxnet")({"x": array})


def test_batches_go_to_the_chosen_context(array_type, mx):
    for device in (mx.cpu(1), "cpu:1"):
        converter = pickle.loads(pickle.dumps(Converter("mxnet", device=device)))
        result = converter(np.arange(3))
        assert (type(result), result.ctx) == (array_type, mx.cpu(1))
        assert result.asnumpy().tolist() == [0, 1, 2]
    with pytest.raises(DataError):
        converter(np.array([1j]))


@pytest.mark.parametrize("device", ["gpu:99", "cuda", "cpu:x"])
def test_a_device_that_is_not_there_is_refused_at_once(mx, device):
    with pytest.raises(ConfigError, match="device="):
        Converter("mxnet", device=device)


def test_pinning_uses_mxnets_allocator_only_when_there_is_a_gpu(array_type, mx, monkeypatch):
    assert Converter("mxnet", pin_memory=True).pinning == "mlock"
    monkeypatch.setattr(mx.context, "num_gpus", lambda: 1)  # cpu_pinned works without one
    converter = Converter("mxnet", pin_memory=True)
    result = converter(np.arange(3))
    assert (converter.pinning, result.ctx) == ("framework", mx.cpu_pinned())
    assert result.asnumpy().tolist() == [0, 1, 2]
