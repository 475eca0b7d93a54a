import os
import subprocess
import sys

import numpy as np
import pytest

from shardloader.errors import ConfigError, DataError
from shardloader.outputs.output import Converter

pytestmark = pytest.mark.extras


@pytest.fixture
def jax():
    import jax

    return jax


def test_an_aligned_array_is_not_copied(jax):
    raw = np.zeros(4096 + 64, np.uint8)
    array = raw[-raw.ctypes.data % 64 :][:4096].view(np.float32)
    batch = Converter("jax")({"x": array, "text": ["a"], "none": None})
    assert isinstance(batch["x"], jax.Array)
    assert batch["x"].unsafe_buffer_pointer() == array.ctypes.data
    assert (batch["text"], batch["none"]) == (["a"], None)


def test_64_bit_values_are_narrowed_only_if_none_changes():
    convert = Converter("jax")
    assert convert(np.array([-(2**31), 2**31 - 1])).dtype == np.int32
    assert convert(np.array([0.5, np.nan, np.inf])).dtype == np.float32
    assert convert(np.array([65_535], ">u2")).tolist() == [65_535]
    for values in ([2**31], [0.1], [1e300], np.array([2**63], np.uint64)):
        with pytest.raises(DataError, match="field 'id' .* jax_enable_x64"):
            convert({"id": np.array(values)})


def test_with_x64_they_are_kept(jax):
    jax.config.update("jax_enable_x64", True)
    try:
        assert Converter("jax")(np.array([2**40])).tolist() == [2**40]
    finally:
        jax.config.update("jax_enable_x64", False)


def test_types_beyond_numpys_own_pass_and_dates_are_refused(jax):
    assert Converter("jax")(np.ones(2, jax.numpy.bfloat16)).dtype == jax.numpy.bfloat16
    with pytest.raises(DataError, match="field 'when' .* JAX has no type"):
        Converter("jax")({"when": np.zeros(1, "datetime64[s]")})


@pytest.mark.parametrize("device", ["cpu:99", "cpu:x", "abacus"])
def test_a_device_that_is_not_there_is_refused_at_once(device):
    with pytest.raises(ConfigError, match="JAX sees"):
        Converter("jax", device=device)


SEVERAL_DEVICES = """
import pickle
import jax, numpy as np
from shardloader.outputs.output import Converter

devices, array = jax.devices(), np.arange(8, dtype=np.int32)
for device in (devices[1], "cpu:1"):
    converter = pickle.loads(pickle.dumps(Converter("jax", device=device)))
    batch = converter([array, jax.numpy.ones(2)])
    assert [x.devices() for x in batch] == [{devices[1]}] * 2
rows = jax.sharding.NamedSharding(jax.sharding.Mesh(devices, "d"), jax.sharding.PartitionSpec("d"))
assert [s.data.shape for s in Converter("jax", device=rows)(array).addressable_shards] == [(4,)] * 2
assert Converter("jax", pin_memory=True).pinning == "mlock"

# The CPU backend has pinned_host memory too, so it can stand in for an accelerator.
jax.default_backend = lambda: "gpu"
kinds, device_put = [], jax.device_put
jax.device_put = lambda x, to: kinds.append(to.memory_kind) or device_put(x, to)
for device, expected in [(devices[1], devices[1:]), (rows, devices)]:
    converter = Converter("jax", pin_memory=True, device=device)
    result = converter(array)
    assert converter.pinning == "framework" and kinds[-2:] == ["pinned_host", "device"]
    assert result.devices() == set(expected) and (result + 1).tolist() == list(range(1, 9))

jax.device_put = device_put
with jax.default_device(devices[1]):
    result = Converter("jax", pin_memory=True)(array)
assert not result.committed and result.devices() == {devices[1]}
"""


def test_batches_go_to_the_chosen_devices_only():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SEVERAL_DEVICES], env=os.environ | flags, check=True)
