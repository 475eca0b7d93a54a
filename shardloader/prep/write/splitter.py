"""Assigns rows to splits as `sl.split` does, whatever the size of the chunks."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.columns.column import Column, Ints
from shardloader.errors import ConfigError
from shardloader.plan import splits
from shardloader.prep.encode.packed_rows import pack
from shardloader.wording import counted


class Splitter:
    """Gives each row's split, in order. Without shares, there is one split, named ""."""

    def __init__(
        self,
        shares: dict[str, float],
        rows: int,
        seed: int,
        groups: Ints | None = None,
        strata: Ints | None = None,
    ) -> None:
        self.names, values = list(shares) or [""], list(shares.values())
        self._ready, self._blocks = np.empty(0, np.int64), splits.dealt(values, rows, seed)
        sizes = np.diff([0, *splits.bounds(values, rows), rows])
        if groups is not None or strata is not None:
            self._ready, self._blocks = splits.assign(values, rows, seed, groups, strata), iter(())
            sizes = np.bincount(self._ready, minlength=len(shares))
        if shares and not sizes.all():
            whole = f"{rows:,} rows" if groups is None else counted(int(groups.max()) + 1, "group")
            raise ConfigError(
                f"--split: {self.names[int(sizes.argmin())]!r} would get none of the {whole}; "
                + ("give it a larger share" if groups is None else "choose another --group")
            )

    def take(self, count: int) -> Ints:
        """For the next rows, the position of each one's split in `names`."""
        if len(self.names) == 1:
            return np.zeros(count, np.int64)
        while len(self._ready) < count:
            # Rows past the end come from an input that grew, which the caller then reports.
            block = next(self._blocks, np.zeros(count, np.int64))
            self._ready = np.concatenate([self._ready, block])
        taken, self._ready = self._ready[:count], self._ready[count:]
        return taken


def value_codes(name: str, parts: list[Column]) -> Ints:
    """For each row of a stored field, the place of its value among the field's sorted values."""
    kind = parts[0].type
    if kind.kind == "dense" and not kind.shape:
        values = np.concatenate([part.buffers()[0] for part in parts])
        return np.unique(values, return_inverse=True)[1]
    if kind.kind not in ("text", "binary"):
        raise ConfigError(
            f"field {name!r} is {kind}, and --stratify and --group take one number or name a row"
        )
    texts = pa.concat_tables(pack({name: part}) for part in parts)[name]
    return np.asarray(pc.index_in(texts, texts.unique().sort()).to_numpy(), np.int64)
