"""What every loader is asked to do."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

# The python workload's transform takes about this long for each row.
TRANSFORM_SECONDS = 200e-6


@dataclass(frozen=True)
class Job:
    name: str
    shards: str
    """The folder that shardloader reads."""
    arrays: str
    """The same rows as one .npy file a field, from which other formats are made."""
    field: str
    rows: int
    size: int
    """Rows a batch or, with `budget`, rows times padded length."""
    run: int
    """Batches a task, for peers that can pay for a message once for many."""
    ragged: bool = False
    budget: bool = False
    keys: tuple[int, ...] = ()
    """Bucket widths. The peers get the ones that shardloader works out for itself."""
    columns: tuple[str, ...] = ()
    """The stored fields that shardloader puts side by side. Peers get them stacked already."""
    codec: str = ""
    """With one, nothing that was decoded may be kept for the next epoch."""
    loops: int = 0
    """The work that the transform does for each row, if there is a transform."""
    own: str = ""
    """The folder that `convert` filled."""
    epochs: int = 1_000_000

    @property
    def files(self) -> list[str]:
        suffixes = (".npz", ".parquet")
        return sorted(str(p) for p in Path(self.shards).iterdir() if p.suffix in suffixes)

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Counted work, not a wait on the clock, which threads could overlap."""
        total = 0
        for number in range(self.loops):
            total += number & 3
        return values + np.float32(total % 7 + 1)

    def transform_batch(self, batch: dict) -> dict:
        if self.loops:
            batch[self.field] = np.stack([self.transform(row) for row in batch[self.field]])
        return batch
