"""The data that is checked. No two rows are equal, so a stale or half-copied batch shows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

import shardloader as sl
from shardloader.batchify import Pad, Stack, Tuple

ROWS = 64
WORKERS = ["auto", (1, 2), 0]


def arrays_of(batch):
    return list(batch.values() if isinstance(batch, dict) else batch)


@dataclass
class Case:
    name: str
    load: Callable
    """Makes the loader, with keywords such as `output` and `device`."""

    @cached_property
    def expected(self):
        """The arrays of each batch of the first epoch, from NumPy output."""
        with self.load() as loader:
            return [[array.copy() for array in arrays_of(batch)] for batch in loader]


class Data:
    def __init__(self, folder, tiny):
        self.folder, generator = folder, np.random.default_rng(0)
        batches, width, rows = (4, 16, 1_000) if tiny else (48, 16_384, 40_000)
        large = folder / "large.npy"
        np.save(large, generator.integers(1 << 30, size=(batches * ROWS, width), dtype=np.int32))
        #: On a GPU, each batch is large enough to be sent by itself.
        self.large = Case("large rows", partial(sl.load, large, ROWS))

        lengths, small = generator.integers(1, 100, rows), folder / "small"
        columns = {
            "ids": [generator.integers(1, 1 << 16, n, dtype=np.uint16) for n in lengths],
            "label": np.arange(rows),
            "features": generator.random((rows, 5), np.float32),
            "flag": generator.random(rows) < 0.5,
        }
        with sl.ShardWriter(small, ragged=["ids"], shard_rows=rows // 4) as writer:
            writer.write_batch(columns)
        #: Several fields, one of them ragged uint16. Many batches are sent together.
        self.small = Case("small rows", partial(sl.load, small, sl.Buckets(ROWS), shuffle=True))

        for number in range(3):
            np.save(folder / f"lengths-{number}.npy", lengths[number::3])

    def other_forms(self):
        """Batches with other kinds of arrays, and batches that Python code makes."""

        def drop_ids(row):
            return row | {"ids": row["ids"][np.random.rand(len(row["ids"])) > 0.1]}

        def add_noise(batch):
            noise = np.random.rand(*batch["features"].shape)
            return batch["ids"][:, ::-1], batch["features"] + noise

        masked = {"ids": sl.Field(dtype="int64", mask="mask"), "flat": sl.Field("ids", flat=True)}
        yield Case("a mask and a flat field", partial(self.small.load, fields=masked))
        yield Case("transform", partial(self.small.load, transform=drop_ids))
        yield Case("batch_transform", partial(self.small.load, batch_transform=add_noise))
        yield Case("DatasetLoader", self._dataset_loader)

    def _dataset_loader(self, workers=0, **options):
        def read(paths):
            lengths = np.concatenate([np.load(path) for path in paths])
            return [
                (np.arange(n, dtype=np.uint16) + row, row) for row, n in enumerate(lengths.tolist())
            ]

        dataset_workers, batch_workers = workers or (0, 0)
        return sl.DatasetLoader(
            str(self.folder / "lengths-*.npy"),
            "random",
            dataset_fn=read,
            batch_sampler_fn=lambda rows: np.array_split(np.arange(len(rows)), len(rows) // ROWS),
            batchify_fn=Tuple(Pad(), Stack()),
            num_dataset_workers=dataset_workers,
            num_batch_workers=batch_workers,
            **options,
        )
