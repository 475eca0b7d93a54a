"""Keeps parsed chunks, so that a later pass need not parse or transform the input again."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from threading import Lock

from shardloader.prep.read.chunk import Advance, Chunk, InputRows, Parse
from shardloader.prep.settings import ReadSettings

MEMORY_BYTES = 32 << 20


class ChunkStore:
    """Chunks that were made from an input: the first few in memory, and the others in files."""

    formats = frozenset[str]()

    def __init__(self, source: InputRows, reading: ReadSettings, folder: Path) -> None:
        """`source` is read again only to find the line of an error."""
        self.names, self.nbytes = source.names, 0
        self._source, self._reading, self._folder = source, reading, folder
        self._sizes: dict[int, int] = {}
        self._held: dict[int, Chunk] = {}
        self._lock = Lock()

    def add(self, number: int, chunk: Chunk, rows: Sequence[int]) -> None:
        """Store a chunk that was made from these rows of the source's chunk with this number.

        Several threads may call this at once.
        """
        size = self._sizes[number] = sum(values.nbytes for values in chunk.columns.values())
        with self._lock:
            self.nbytes += size
            fits = self.nbytes <= MEMORY_BYTES
        if fits:
            self._held[number] = replace(chunk, locate=partial(self._locate, number, rows))
            return
        with open(self._folder / f"chunk-{number}", "wb") as file:
            rest = chunk.names, chunk.delimiter, chunk.key_counts
            pickle.dump((rows, chunk.columns, *rest), file, protocol=5)

    def read(self, reading: ReadSettings, advance: Advance, last: bool = False) -> Iterator[Parse]:
        """On the `last` reading, each chunk frees its space."""
        for number in range(len(self._sizes)):
            advance(self._sizes[number])
            yield partial(self._load, number, last)

    def _load(self, number: int, remove: bool) -> Chunk:
        if number in self._held:
            return self._held.pop(number) if remove else self._held[number]
        with open(path := self._folder / f"chunk-{number}", "rb") as file:
            rows, columns, *rest = pickle.load(file)  # written by `add`
        if remove:
            path.unlink()
        return Chunk(columns, len(rows), partial(self._locate, number, rows), *rest)

    def _locate(self, number: int, rows: Sequence[int], row: int) -> str:
        parse = next(islice(self._source.read(self._reading, int), number, None))
        return parse().locate(rows[row])
