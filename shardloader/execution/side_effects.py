"""Finds the attributes that fetching an item may write, such as a file that it opens or a cache."""

import dis
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

_ENTRY_POINTS = "__getitem__", "__getitems__", "__len__", "__call__"
_MUTATING_METHODS = {"add", "append", "setdefault", "update"}


def written_by_fetching(owners: Iterable[Any], for_globals: str) -> set[str]:
    """`owners` are classes and functions. Methods count if an entry point names them, directly or
    not. The result has `for_globals` if that code writes to any global."""
    members: dict[str, list[Any]] = {}
    for owner in owners:
        bases = owner.__mro__ if isinstance(owner, type) else ()
        for name, member in [("__call__", owner), *(m for b in bases for m in vars(b).items())]:
            members.setdefault(name, []).append(member)
    written, seen = set[str](), set[Any]()
    queue = [member for name in _ENTRY_POINTS for member in members.get(name, ())]
    while queue:
        if isinstance(member := queue.pop(), cached_property):
            written.add(str(member.attrname))
        queue += filter(None, (getattr(member, n, None) for n in ("fget", "func", "__wrapped__")))
        if not isinstance(member, FunctionType) or member in seen:
            continue
        seen.add(member)
        for code in _with_nested(member.__code__):
            written.update(_written_by(code, for_globals))
            queue += [own for name in code.co_names for own in members.get(name, ())]
            helpers = map(member.__globals__.get, code.co_names)
            queue += [own for own in helpers if isinstance(own, FunctionType)]
    return written


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _written_by(code: CodeType, for_globals: str) -> Iterator[str]:
    """In `self.cache[row] = item`, loading `cache` begins at the same column as the store."""
    steps = [(s, p.lineno, p.col_offset) for s in dis.get_instructions(code) if (p := s.positions)]
    mutated = {
        (line, column)
        for step, line, column in steps
        if step.opname == "STORE_SUBSCR" or step.argrepr.split(" + ")[0] in _MUTATING_METHODS
    }
    for step, *start in steps:
        action, _, place = step.opname.partition("_")
        if action == "STORE" or (action == "LOAD" and tuple(start) in mutated):
            if place == "ATTR":
                yield step.argval
            elif place == "GLOBAL":
                yield for_globals
