"""Every n-th element, such as a rank's."""

from dataclasses import replace
from typing import Any

from shardloader.arguments import place_among
from shardloader.pipes.kinds import IterPipe
from shardloader.pipes.stages.transform import Transform, TransformCursor


class Sharder(Transform):
    settings = ("num_parts", "part_index")
    splittable = False
    keeps_elements = True

    def __init__(self, source: IterPipe[Any], num_parts: int, part_index: int) -> None:
        self.source = source
        self.part_index, self.num_parts = place_among(
            part_index, num_parts, "part_index", "num_parts"
        )

    def __len__(self) -> int:
        return len(range(self.part_index, len(self.source), self.num_parts))

    def _division(self) -> tuple[int, int]:
        return self.part_index, self.num_parts

    class Cursor(TransformCursor):
        def start(self) -> None:
            if self.pipe.num_parts > 1:
                self._scope = replace(self._scope, sharded=True)
            super().start()

        def next(self) -> Any:
            source, pipe = self.source, self.pipe
            while True:
                mine = source._delivered % pipe.num_parts == pipe.part_index
                item = next(source)
                if mine:
                    return item
