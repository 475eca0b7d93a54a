import pickle
import sys

import numpy as np
import pytest

from shardloader.errors import ConfigError
from shardloader.outputs.output import Converter


def test_numpy_output_is_the_batch_itself():
    converter, batch = pickle.loads(pickle.dumps(Converter())), {"x": np.ones(2)}
    assert converter(batch) is batch
    assert (converter.identity, converter.pinning) == (True, "off")


def test_pinning_numpy_falls_to_the_arena():
    converter = Converter(pin_memory=True)
    assert (converter.locks_arena, converter.pinning) == (True, "mlock")


@pytest.mark.parametrize("name", ["torch", "jax", "mxnet"])
def test_a_missing_framework_says_how_to_install_it(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ConfigError, match=f'pip install "{name}'):
        Converter(name)


def test_bad_arguments_are_named():
    with pytest.raises(ConfigError, match="not 'tf'"):
        Converter("tf")
    with pytest.raises(ConfigError, match="needs a framework"):
        Converter(device="cuda")
