"""Keeps parsed chunks, so that a later pass need not parse or transform the input again."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from threading import Lock

from shardloader.prep.read.chunk import Advance, Chunk, Parse

MEMORY_BYTES = 32 << 20


class ChunkStore:
    """The chunks of an input: the first few in memory, and each of the others in a file."""

    def __init__(self, folder: Path, originals: Callable[[], Iterator[Parse]]) -> None:
        """`originals` reads the input again, which is done only to find the line of an error."""
        self._folder, self._originals = folder, originals
        self._sizes: dict[int, int] = {}
        self._held: dict[int, Chunk] = {}
        self._lock = Lock()
        self.nbytes = 0

    def add(self, number: int, chunk: Chunk, rows: Sequence[int]) -> None:
        """Store a chunk that was made from these rows of the input's chunk with this number.

        Several threads may call this at once.
        """
        size = self._sizes[number] = sum(values.nbytes for values in chunk.columns.values())
        with self._lock:
            self.nbytes += size
            fits = self.nbytes <= MEMORY_BYTES
        if fits:
            self._held[number] = replace(chunk, locate=partial(self._locate, number, rows))
            return
        self._folder.mkdir(exist_ok=True)
        with open(self._folder / str(number), "wb") as file:
            pickle.dump((rows, chunk.columns, chunk.names, chunk.delimiter), file, protocol=5)

    def read(self, advance: Advance, remove: bool) -> Iterator[Parse]:
        """With `remove`, each chunk frees its space as it is read."""
        for number in range(len(self._sizes)):
            advance(self._sizes[number])
            yield partial(self._load, number, remove)

    def _load(self, number: int, remove: bool) -> Chunk:
        if number in self._held:
            return self._held.pop(number) if remove else self._held[number]
        with open(path := self._folder / str(number), "rb") as file:
            rows, columns, names, delimiter = pickle.load(file)  # written by `add`
        if remove:
            path.unlink()
        return Chunk(columns, len(rows), partial(self._locate, number, rows), names, delimiter)

    def _locate(self, number: int, rows: Sequence[int], row: int) -> str:
        parse = next(islice(self._originals(), number, None))
        return parse().locate(rows[row])
