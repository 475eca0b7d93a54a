"""Class names, in the form in which the kernel looks text up among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, TextColumn
from shardloader.errors import DataError


class Classes(NamedTuple):
    """The names are sorted by length and then by bytes, for a binary search. `codes` has the code
    of each, and after those the code of any other text, if that is allowed."""

    utf8: NDArray[np.uint8]
    offsets: Ints
    codes: Ints
    by_name: dict[bytes, int]

    @classmethod
    def of(cls, names: Sequence[str], other: int | None = None) -> "Classes":
        by_name = {_encoded(name): code for code, name in enumerate(names)}
        ordered = sorted(by_name, key=lambda name: (len(name), name))
        codes = [by_name[name] for name in ordered] + ([] if other is None else [other])
        text = TextColumn.of(ordered)
        return cls(text.utf8, text.offsets, np.array(codes, np.int64), by_name)

    def code(self, text: str | bytes, field: str) -> int:
        if (code := self.by_name.get(utf8 := _encoded(text))) is not None:
            return code
        if len(self.codes) > len(self.by_name):
            return int(self.codes[-1])
        raise DataError(
            f"field {field!r} holds {utf8.decode(errors='replace')!r:.80}, which is not among its "
            "classes; add it to them, or give all other values a code, as with fill=-1"
        )


def _encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode("utf-8", "surrogatepass")
