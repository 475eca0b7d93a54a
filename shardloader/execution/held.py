"""The random generators that a user's datasets and functions hold.

Each worker has a copy of them, so all would draw the same numbers. They are found by following
attributes, containers, closures and the globals that the user's own code names. The path to each
is the same in every process, and gives it its seed.
"""

import logging
import pickle
import random
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from shardloader.execution.pickling import global_generators
from shardloader.execution.tracebacks import PACKAGE
from shardloader.ordering import derive_seed

Path = tuple[str | int, ...]
# A dataset may hold millions of objects. The rest of a long container is searched only if its
# first items lead to a generator, and the search of a root ends after so many objects.
_FIRST_ITEMS, _MOST_OBJECTS = 256, 50_000
_PLAIN = {int, float, complex, bool, str, bytes, type(None), np.ndarray}
_ENTRY_POINTS = {"__call__", "__getitem__", "__getitems__", "forward"}  # of a library's class
_UNRELATED = logging.Logger, threading.Thread
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Access(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]
    seed: Callable[[int], object]


class HeldGenerators:
    """Those that can be reached from `roots`. They are looked for at first use."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldGenerators, (self._roots,)

    def forget(self) -> None:
        self._found: dict[int, tuple[int, _Access]] | None = None
        self.settled = False

    def seed(self, seed: int) -> None:
        for own, access in self._known():
            access.seed(derive_seed(seed, own))

    def states(self) -> list[tuple[Callable[[Any], object], Any]]:
        """For each, the function that sets its state, and that state."""
        return [(access.put, access.get()) for _, access in self._known()]

    def settle(self) -> bool:
        """After the first call of the user's code: whether that has made further generators."""
        before, self.settled = self._found or {}, True
        self._found = {key: before.get(key, new) for key, new in self._search().items()}
        return not self._found.keys() <= before.keys()

    def _known(self) -> Iterable[tuple[int, _Access]]:
        if self._found is None:
            self._found = self._search()
        return self._found.values()

    def _search(self) -> dict[int, tuple[int, _Access]]:
        found: dict[int, tuple[int, _Access]] = {}
        for name, root in self._roots.items():
            # Two that the user has seeded alike, as for an image and its mask, stay in step.
            twins: dict[bytes, int] = {}
            for path, generator, access in _generators_in(root):
                state = access.get()
                text = pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)
                own = twins.setdefault(text, derive_seed(name, *path))
                found.setdefault(id(generator), (own, access))
        return found


def held_by(owner: object, **roots: Any) -> HeldGenerators:
    """Those of the roots, remembered on their `owner` so that each process looks only once."""
    if "_held" not in vars(owner):
        vars(owner)["_held"] = HeldGenerators(roots)
    held: HeldGenerators = vars(owner)["_held"]
    return held


def _generators_in(root: Any) -> Iterator[tuple[Path, Any, _Access]]:
    """Breadth first, so each has its shortest path."""
    queue: deque[tuple[Path, Any]] = deque([((), root)])
    # The objects are kept, so that no id is used again. The global ones are seeded apart.
    seen = {id(generator): generator for generator in global_generators().values()}
    unread: dict[Path, Iterator[tuple[Any, Any]]] = {}
    room = _MOST_OBJECTS

    def add(path: Path, parts: Iterable[tuple[Any, Any]]) -> None:
        for place, (key, part) in enumerate(parts):
            if type(part) not in _PLAIN:
                queue.append(((*path, key if type(key) in (str, int) else place), part))

    while queue:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(type(value), np.random.Generator):
            queue.appendleft((path, value.bit_generator))
        elif access := _access_to(value):
            yield path, value, access
            room += _FIRST_ITEMS
            for end in range(len(path)):
                add(path[:end], unread.pop(path[:end], ()))
        elif (room := room - 1) > len(queue):
            with suppress(Exception):  # such as a proxy that is not bound yet
                add(path, sorted(_attributes(value), key=lambda part: str(part[0])))
                if (items := _items(value)) is not None:
                    add(path, islice(items, _FIRST_ITEMS))
                    unread[path] = items


def _items(value: Any) -> Iterator[tuple[Any, Any]] | None:
    if issubclass(type(value), dict):
        return iter(dict.items(value))
    for kind in (list, tuple, deque):
        if issubclass(type(value), kind):
            return enumerate(kind.__iter__(value))  # a subclass's own method may fetch data
    return None


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is FunctionType:
        yield from _named_by(value)
    elif kind is partial:
        yield from {"func": value.func, "args": value.args, **value.keywords}.items()
    elif kind is property:
        yield "fget", value.fget
    elif issubclass(kind, type):
        for base in value.__mro__:
            own = is_users_class(base)
            for name, part in vars(base).items():
                if own or name in _ENTRY_POINTS or is_generator(part):
                    yield name, part
    elif kind in (MethodType, BuiltinMethodType, staticmethod, classmethod):
        yield from ((name, getattr(value, name, None)) for name in ("__self__", "__func__"))
    elif not (issubclass(kind, (ModuleType, *_UNRELATED)) or kind.__module__ == "builtins"):
        with suppress(AttributeError):
            yield from object.__getattribute__(value, "__dict__").items()
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                with suppress(AttributeError):
                    if type(slot) is MemberDescriptorType:
                        yield name, slot.__get__(value)
        yield "__class__", kind


def _named_by(function: Any) -> Iterator[tuple[str, Any]]:
    """A function's defaults, closure and globals. A library's globals are not followed further."""
    code = function.__code__
    yield from {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}.items()
    yield from vars(function).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            yield name, cell.cell_contents
    names, own = sorted(_names(code)), _is_users_file(code.co_filename)
    for name in filter(function.__globals__.__contains__, names):
        value = function.__globals__[name]
        if own or is_generator(value):
            yield name, value
        if own and type(value) is ModuleType and _is_users_file(vars(value).get("__file__")):
            yield from ((f"{name}.{inner}", vars(value).get(inner)) for inner in names)


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if type(constant) is CodeType)
    return set(code.co_names).union(*inner)


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    sent = module is None or kind.__module__ == "__main__"  # to a worker, by value
    return sent or _is_users_file(vars(module).get("__file__"))


def _is_users_file(path: str | None) -> bool:
    installed = not path or "site-packages" in path or "dist-packages" in path
    return not (installed or str(path).startswith((_STANDARD_LIBRARY, PACKAGE, "<frozen")))


def is_generator(value: Any) -> bool:
    return type(value) is np.random.Generator or _access_to(value) is not None


def _access_to(value: Any) -> _Access | None:
    """How to read, set and seed its state, if it is a generator."""
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _Access(value.getstate, value.setstate, value.seed)
    if issubclass(kind, np.random.BitGenerator):
        put = partial(setattr, value, "state")
        return _Access(lambda: value.state, put, lambda seed: put(kind(seed).state))
    if issubclass(kind, np.random.RandomState):
        return _Access(partial(value.get_state, False), value.set_state, partial(_reseed, value))
    if kind is getattr(sys.modules.get("torch"), "Generator", None):
        return _Access(value.get_state, value.set_state, value.manual_seed)
    return None


def _reseed(legacy: Any, seed: int) -> None:
    if (kind := type(legacy._bit_generator)) is np.random.MT19937:
        legacy.seed(divmod(seed, 2**32))
    else:
        legacy.set_state({**kind(seed).state, "has_gauss": 0, "gauss": 0.0})
