"""Reading a pipe of either kind, `IterPipe` or `MapPipe`: its loops, passes and element spec."""

from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

from shardloader.arguments import whole_number
from shardloader.errors import ConfigError
from shardloader.execution.tracebacks import fold
from shardloader.ordering import in_plan
from shardloader.pipes import spec
from shardloader.pipes.cursor import Cursor, starting
from shardloader.pipes.division import check_divided
from shardloader.pipes.graphs.graph import traverse
from shardloader.pipes.loops import next_loop
from shardloader.pipes.pipe import Pipe, upstream
from shardloader.pipes.scope import Scope, current_scope

T_co = TypeVar("T_co", covariant=True)
_SAFE_STAGES = 100  # opening one takes seven frames, of the thousand that Python allows by default


class Readable(Pipe, Generic[T_co]):
    """A pipe that can be iterated, which both kinds can."""

    #: False if passes may differ in length, so that `repeat` cannot multiply `len()`.
    steady_length: ClassVar[bool] = True

    @property
    def element_spec(self) -> Any:
        """The dicts and tuples of an element, with an `ArraySpec` in place of each value.

        Unless it was declared, it is inferred from the first 64 elements. That calls your
        functions, but does not disturb any iteration.

        Example:
            >>> pipes.iterable([{"ids": [1]}, {"ids": [2, 3]}]).element_spec
            {'ids': ArraySpec('int64', (None,))}
        """
        if "spec" not in self._cache:
            self._cache["spec"] = self._known_spec() or [spec.infer(self)]
        return self._cache["spec"][0]

    @element_spec.setter
    def element_spec(self, element_spec: Any) -> None:
        self._declared_spec = [spec.declared(element_spec)]

    def cursor(self, epoch: int = 0) -> Cursor[T_co]:
        """Start a pass of your choice, where `iter(pipe)` starts the one after the last loop's.

        Args:
            epoch: The number of the pass. Random stages give another order for each.

        Returns:
            An iterator that can be saved, restored and closed.

        Raises:
            ConfigError: `epoch` is not a whole number, or the chain of stages is too long for
                Python's recursion limit.

        Example:
            >>> pipe = pipes.iterable(range(8)).shuffle(8)
            >>> list(pipe.cursor(0)) == list(pipe.cursor(1))
            False
        """
        return self._cursor(whole_number(epoch, "epoch", 0), current_scope())

    def _cursor(self, epoch: int, scope: Scope) -> Cursor[T_co]:
        check_divided(self)
        try:
            return self._open(epoch, scope)
        except RecursionError:
            if (count := len(upstream([self]))) < _SAFE_STAGES:
                raise
            raise ConfigError(
                f"a chain of {count} stages is too deep for Python's recursion limit; "
                "join neighbouring functions into one, or use sys.setrecursionlimit"
            ) from None

    def __iter__(self) -> Cursor[T_co]:
        parent = starting.get()
        try:
            if parent:
                return parent.open(self)
            # What a seeded function reads must not depend on the calls before it.
            return self.cursor() if in_plan() else self._loop()
        except Exception as error:
            fold(error)
            raise

    def _loop(self) -> Cursor[T_co]:
        loop = next_loop(self)
        loop.opening = True
        try:
            cursor = self._cursor(loop.epoch, replace(current_scope(), loop=loop))
        finally:
            loop.opening = False
        cursor._lead(loop)
        return cursor

    def _open(self, epoch: int, scope: Scope) -> Cursor[T_co]:
        raise NotImplementedError

    def _known_spec(self) -> list[Any]:
        """The spec in a list, if it is known without reading; else an empty list."""
        declared = type(self).element_spec is not Readable.element_spec
        return [self.element_spec] if declared else getattr(self, "_declared_spec", [])

    def _repr_svg_(self) -> str:
        return traverse(self)._repr_svg_()
