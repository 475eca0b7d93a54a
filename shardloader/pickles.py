"""The names that pickles hold in place of inner ones, so that inner modules can move.

Pickles name this module, `rebuild` and `find`, so those must stay. They are given a public name
such as "shardloader.Rows", or one of `HOMES`. Such a name stays too, and so do the arguments or
attributes of what it stands for, unless `VERSION` is raised and `legacy` converts them.
"""

import copyreg
import importlib
import io
import marshal
import pickle
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from shardloader.errors import CheckpointError

VERSION = 2
#: Where each name is defined today.
HOMES = {
    "instance": "pickles:blank_instance",
    "pipe": "pipes.pipe:blank",
    "cursor": "pipes.cursor:reopen",
    "packed": "pipes.cloudpickled:unpack",
    "empty cache": "pipes.pipe:empty_cache",
    "error": "pipes.errors:revive",
    "bare error": "execution.failures:_bare",
    "array": "execution.pickling:_array",
    "tensor": "execution.pickling:_tensor",
    "stack": "pipes.stages.batcher:stack",
    "rows_of": "pipes.stages.flat_mapper:rows_of",
    "Parallelism": "pipes.runs:Parallelism",
    "Converter": "outputs.output:Converter",
    # What a user's own stage refers to, when its class is pickled by value.
    "note_stage": "pipes.errors:note_stage",
    "current_scope": "pipes.scope:current_scope",
    # Stages that importing `pipes` does not define.
    "iter.Loader": "loader.pipe:Loader",
    "iter.Part": "loader.pipe:Part",
    "iter.Remote": "service.remote:Remote",
    # What `split` gives, and what the GluonNLP loader wraps around its arguments.
    "Subset": "plan.choices:Subset",
    "MXNet mode": "gluon.mode:_adopt",
    "given bare path": "gluon.loading:_GivenBarePath",
    "marked": "gluon.twins:_Marked",
    "marked list": "gluon.twins:_MarkedList",
}
_NAMES = {f"shardloader.{home}": name for name, home in HOMES.items()}


def find(name: str, version: int = VERSION) -> Any:
    """The class or function that a pickle of this format version means by `name`."""
    check_version("the pickle", version, VERSION)
    if version < VERSION:
        return importlib.import_module("shardloader.legacy.version_1").find(name)
    path = f"shardloader.{HOMES[name]}".replace(":", ".") if name in HOMES else name
    module, _, attribute = path.rpartition(".")
    if module and hasattr(home := importlib.import_module(module), attribute):
        return getattr(home, attribute)
    raise CheckpointError(
        f"the pickle is from a newer shardloader: it holds {name!r}; upgrade shardloader"
    )


def check_version(what: str, version: int, newest: int) -> None:
    if version > newest:
        raise CheckpointError(
            f"{what} is from a newer shardloader: it has format version {version}, and this one "
            f"reads up to version {newest}; upgrade shardloader"
        )


def rebuild(name: str, version: int, *args: Any) -> Any:
    return find(name, version)(*args)


def reduced(name: str, *args: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns, to have the function of this name called with `args`."""
    return rebuild, (name, VERSION, *args)


def publish(module: str, values: Iterable[Any]) -> None:
    """Have pickles name these classes and functions after the public module that exports them.

    A class keeps its `__module__`, by which `inspect` finds its source. Its instances get a
    reducer instead, which every pickler uses.
    """
    for value in values:
        if isinstance(value, FunctionType):
            value.__module__ = module
        elif isinstance(value, type) and _home(value) not in _NAMES:
            _NAMES[_home(value)] = f"{module}.{value.__name__}"
            copyreg.pickle(value, _reduce_public)


def by_public_name(value: Any) -> Any:
    """`value`, or for a public class, what any pickler stores as that class's public name."""
    name = isinstance(value, type) and _NAMES.get(_home(value))
    return _Name(name) if name else value


class _Name(str):
    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return find, (str(self), VERSION)


def _home(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}"


def _reduce_public(value: Any) -> Any:
    """The instance's own reduction, with its public name in place of its class."""
    make, args, *rest = value.__reduce_ex__(2)
    name = _NAMES[_home(type(value))]
    if make is copyreg.__newobj__:  # type: ignore[attr-defined]
        return *reduced("instance", name, *args[1:]), *rest
    return (*reduced(name, *args), *rest) if make is type(value) else (make, args, *rest)


def blank_instance(name: str, *args: Any) -> Any:
    """An instance of a public class, for a pickle to fill."""
    cls = find(name)
    return cls.__new__(cls, *args)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, with public names and those of `HOMES` for classes and functions."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | FunctionType) and (name := _NAMES.get(_home(value))):
            return find, (name, VERSION)
        return super().reducer_override(value)


def dumps(value: Any, buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    stream = io.BytesIO()
    Pickler(stream, 5, buffer_callback).dump(value)
    return stream.getvalue()
