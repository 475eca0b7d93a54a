"""Carries `mx.npx.set_np()` to workers, which are fresh interpreters.

Arrays pickled in one mode do not load in the other. Importing MXNet takes a second or more, so a
worker sets the mode only if and when something there imports it.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from shardloader import pickles


class NumpyMode:
    """Unpickling this puts MXNet in the mode that it was in when this was pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        mx = sys.modules.get("mxnet")
        mode = (False, False) if mx is None else (mx.npx.is_np_shape(), mx.npx.is_np_array())
        return pickles.reduced("MXNet mode", *map(bool, mode))


def _adopt(shape: bool, array: bool) -> NumpyMode:
    if shape and "mxnet" in sys.modules:
        sys.modules["mxnet"].npx.set_np(shape, array)
    elif shape:
        sys.meta_path.insert(0, _OnImport(array))
    return NumpyMode()


class _OnImport:
    """An import hook that serves once."""

    def __init__(self, array: bool) -> None:
        self._array = array

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "mxnet":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_set_mode(module: ModuleType) -> None:
            del loader.exec_module
            run(module)
            module.npx.set_np(True, self._array)

        loader.exec_module = run_and_set_mode
        return spec
