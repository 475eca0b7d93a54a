"""A registered dataset on a worker: the pieces of each pass, and a stream for each piece."""

import copy
import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from shardloader.collate.decoders.on_device import is_on_device
from shardloader.errors import CheckpointError, ConfigError
from shardloader.legacy.service import seeds_apart
from shardloader.loader.pipe import Loader
from shardloader.loader.stream import BatchStream, Engine
from shardloader.memory.host import available_cores, default_budget
from shardloader.ordering import derive_seed, kept_apart
from shardloader.outputs.output import Converter
from shardloader.pipes import IterPipe
from shardloader.pipes.errors import deliver, pull
from shardloader.pipes.pipe import known_length, upstream
from shardloader.pipes.spec import ANYTHING
from shardloader.pipes.stages.batcher import Bucketer
from shardloader.pipes.stages.mapper import Mapper
from shardloader.pipes.stages.shuffler import Shuffler
from shardloader.pipes.stages.transform import TransformCursor
from shardloader.pipes.state import saved_orders, use_orders
from shardloader.plan.position import Fingerprint, Position
from shardloader.plan.ranks import RankInfo, Ranks, Split, find_rank
from shardloader.plan.schedule import EpochSchedule, Slice, SliceSchedule
from shardloader.service.actors.streams import LoaderStream, PipeStream, Stream
from shardloader.service.messages import Description, PassRequest, Piece, Plan
from shardloader.service.payloads import Payload, stored_payload

# The number of splits depends on the pipe alone, so that ranks and checkpoints agree on it.
_FEWEST_SPLITS, _MOST_SPLITS, _SPLIT_ELEMENTS = 64, 1024, 256
# Each split of a parallel map starts processes of its own.
_FEWEST_COSTLY_SPLITS, _COSTLY_SPLIT_ELEMENTS = 8, 4096


class ServedPipe:
    """Its windows are the pipe's splits."""

    def __init__(self, load: Callable[[], IterPipe[Any]], pipe: IterPipe[Any]) -> None:
        """`load` gives another copy of the pipe."""
        self._load, self.pipe = load, pipe
        self._splits: dict[int, list[IterPipe[Any]]] = {}

    def describe(self, compression: str | None) -> Description:
        spec = ANYTHING
        with suppress(Exception):  # readers get the error, at its place in the stream
            spec = self.pipe.element_spec
        label = " > ".join(type(stage).__name__ for stage in reversed(upstream([self.pipe])))
        about = label, stored_payload(spec), compression, self._fingerprint()
        return Description(*about, is_loader=False, place=None, orders=saved_orders(self.pipe))

    def _fingerprint(self) -> Fingerprint:
        chain = [f"{type(s).__name__}({s._describe_settings()})" for s in upstream([self.pipe])]
        digest = hashlib.blake2b(repr(chain).encode(), digest_size=8).hexdigest()
        return Fingerprint({"elements": known_length(self.pipe)}, {"stages": digest})

    def attend(self, request: PassRequest) -> None:
        """The next call is on behalf of this reader."""

    def plan(self, request: PassRequest) -> Plan:
        position, place = request.position, request.place
        sizes = [known_length(split) for split in self._windows(position.epoch)]
        start, first = position.window or (0, 0)
        if place.world_size == 1 and (position.window or not position.splits):
            _check_world(position, 1, sized=None not in sizes)
            pieces = [Piece(start, first, bookmark=request.bookmark)]
            pieces += [Piece(window) for window in range(start + 1, len(sizes))]
            return Plan(pieces[: len(sizes) - start])
        _check_world(position, place.world_size, None not in sizes and place.tail != "uneven")
        if None in sizes:
            return Plan([] if start else [Piece(0, first, bookmark=request.bookmark)])
        return Plan(_share([size or 0 for size in sizes], position, place))

    def stream(self, request: PassRequest, piece: Piece) -> Stream:
        epoch = request.position.epoch
        if request.copies:
            pipe = self._load()  # forks would share their pass among the copies
        elif request.place.world_size > 1 and piece.last is None:
            pipe = Stride(self._load(), request.place)
        else:
            pipe = self._windows(epoch)[piece.window]
        apart = seeds_apart(request.orders, upstream([self.pipe]))
        seed = kept_apart(derive_seed("service", epoch, piece.window), apart)
        return PipeStream(piece, partial(pipe.cursor, epoch), seed)

    def length(self, request: PassRequest) -> int:
        sizes = [known_length(split) for split in self._windows(request.position.epoch)]
        if None in sizes:
            raise TypeError(f"{self.pipe!r} has no length that is known without reading it")
        total = sum(size or 0 for size in sizes)
        return Split.after(total, (), request.place).steps(request.place.rank)

    def close(self) -> None:
        self._splits = {}

    def _windows(self, epoch: int) -> list[IterPipe[Any]]:
        if epoch not in self._splits:
            self._splits = {e: known for e, known in self._splits.items() if abs(e - epoch) < 2}
            self._splits[epoch] = list(self.pipe.split(_split_count(self.pipe), epoch))
        return self._splits[epoch]


class ServedLoader(ServedPipe):
    """Its windows are the loader's own, and any stretch of one can be made alone."""

    def __init__(self, load: Callable[[], IterPipe[Any]], pipe: IterPipe[Any]) -> None:
        super().__init__(load, pipe)
        assert isinstance(pipe, Loader)
        if not isinstance(schedule := pipe.spec.schedule, EpochSchedule):
            raise ConfigError(
                "the service shares out batches in its own way, so it cannot keep a loader's "
                "steps; read this loader in the training processes, or leave out steps="
            )
        self._spec, self._schedule = pipe.spec, schedule
        self._engine = Engine(pipe.spec, self._own_place())

    def describe(self, compression: str | None) -> Description:
        description = super().describe(compression)
        label = f"Loader({', '.join(text for _, text in self._spec.tiers())})"
        return description._replace(
            label=label, is_loader=True, place=self._own_place(), orders=None
        )

    def attend(self, request: PassRequest) -> None:
        self._engine.workers.rank = request.place

    def _own_place(self) -> RankInfo:
        return find_rank(self._spec.options.ranks)

    def _fingerprint(self) -> Fingerprint:
        self._engine.reader.identify()
        return self._spec.fingerprint()

    def plan(self, request: PassRequest) -> Plan:
        position = request.position
        slices, _ = self._engine.ask(partial(self._schedule.rest, position), position.epoch)
        pieces = [Piece(*part[1:6], boundaries=part.boundaries) for part in slices]
        return Plan(pieces, divisible=True, cheap=not self._spec.calls_user)

    def stream(self, request: PassRequest, piece: Piece) -> Stream:
        if request.copies:
            return super().stream(request, piece)
        start = Position(request.position.epoch)
        schedule = SliceSchedule([Slice(start.epoch, *piece[:5], piece.boundaries)])
        return LoaderStream(piece, BatchStream(self._spec, schedule, start, self._engine))

    def length(self, request: PassRequest) -> int:
        position = request.position
        return self._engine.ask(partial(self._schedule.length, position), position.epoch)

    def close(self) -> None:
        self._engine.close()


class Stride(IterPipe[Any]):
    """This rank's element of each `world_size`, which gives ranks equal steps where nobody knows
    how long the stream is. Its state is the same on every rank."""

    def __init__(self, source: IterPipe[Any], place: RankInfo) -> None:
        self.source, self.place = source, place

    class Cursor(TransformCursor):
        def next(self) -> Any:
            rank, world_size, tail, _ = self.pipe.place
            row: list[Any] = []
            with suppress(StopIteration):
                while len(row) < world_size:
                    row.append(pull(self.source))
            fewest = {"repeat": 1, "drop": world_size, "uneven": rank + 1}[tail]
            if len(row) < fewest:
                raise StopIteration
            return deliver(row[rank % len(row)])


def serve(payload: Payload, orders: tuple[Any, ...] | None = None) -> ServedPipe:
    pipe = (load := partial(_load, payload, orders))()
    return (ServedLoader if isinstance(pipe, Loader) else ServedPipe)(load, pipe)


def _load(payload: Payload, orders: tuple[Any, ...] | None) -> IterPipe[Any]:
    pipe: IterPipe[Any] = payload.value()
    if orders is not None:
        use_orders(pipe, orders)
    for stage in upstream([pipe]):
        if isinstance(stage, Loader):
            _fit_to_worker(stage, converts=stage is not pipe)
    return pipe


def _fit_to_worker(loader: Loader, converts: bool) -> None:
    """The service's workers are the parallelism. Only a timeout needs processes below them."""
    if any(map(is_on_device, getattr(loader.spec.context, "decoders", {}).values())):
        raise ConfigError(
            "the service's workers cannot decode on a trainer's device; leave on_device=True out, "
            "or read this loader in the training processes"
        )
    options = loader.spec.options
    known = not (options.ranks._automatic or options.ranks._assumed)
    loader.spec = copy.copy(loader.spec)
    loader.spec.options = replace(
        options,
        workers=(1, 1) if options.timeout else (0, 0),
        ranks=options.ranks if known else Ranks(0, 1, options.ranks.tail),
        converter=options.converter if converts else Converter(),
        dataset_prefetch=0,
        batch_prefetch=None,
        memory_budget=options.memory_budget or default_budget() // available_cores(),
    )


def _split_count(pipe: IterPipe[Any]) -> int:
    chain = upstream([pipe])
    length = known_length(pipe) or 0
    count = min(max(length // _SPLIT_ELEMENTS, _FEWEST_SPLITS), _MOST_SPLITS)
    if any(isinstance(s, Mapper) and s.how.in_processes for s in chain):
        count = min(count, max(length // _COSTLY_SPLIT_ELEMENTS, _FEWEST_COSTLY_SPLITS))
    for stage in chain:
        # A split that is shorter than the buffer would be mixed less well than was asked for.
        if isinstance(stage, Shuffler | Bucketer) and (size := known_length(stage.source)):
            count = min(count, max(size // stage.buffer_size, 1))
    return count


def _check_world(position: Position, world_size: int, sized: bool) -> None:
    if not sized and (history := position.under(world_size)[0]):
        raise CheckpointError(
            f"the checkpoint is from a world size of {history[-1][0]}, not {world_size}; only a "
            'dataset of known length, without tail="uneven", can be shared out anew'
        )


def _share(sizes: list[int], position: Position, place: RankInfo) -> list[Piece]:
    """A rank's contiguous part of the splits, as a loader's ranks take theirs."""
    history, done = position.under(place.world_size)
    split = Split.after(sum(sizes), history, place)
    parts: list[tuple[int, int, int | None]] = [(*own, None) for own in split.own(place.rank, done)]
    if (again := split.repeat(place.rank)) is not None and done < split.steps(place.rank):
        parts.append((again, again + 1, place.rank))
    return [
        Piece(window, max(start, low) - low, min(stop, high) - low, high - low, repeat)
        for start, stop, repeat in parts
        for window, (low, high) in enumerate(pairwise(accumulate(sizes, initial=0)))
        if max(start, low) < min(stop, high)
    ]
