"""A stage that declares its element spec."""

from typing import Any

from shardloader.pipes import spec
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.stages.transform import OneToOne, TransformCursor


class Declared(OneToOne):
    _in_step = True

    def __init__(self, source: IterPipe[Any], element_spec: Any) -> None:
        self.source, self.spec = source, spec.declared(element_spec)

    def extra_repr(self) -> str:
        return repr(self.spec)

    def _known_spec(self) -> list[Any]:
        return [self.spec]

    class Cursor(TransformCursor):
        def next(self) -> Any:
            item = next(self.source)
            spec.check_spec(self.pipe.spec, item)
            return item
