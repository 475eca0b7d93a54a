"""A loader as a pipe: pass n of it is epoch n, and a loop over it moves the loader."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from shardloader import pipes
from shardloader.errors import CheckpointError, ConfigError
from shardloader.execution.gauge import BufferStats
from shardloader.legacy.pipes import OLD_ORDER, described_slices, upgraded_slices
from shardloader.loader.cursor import LoaderCursor, Progress
from shardloader.loader.pickling import restored_loader, saved_loader
from shardloader.loader.spec import LoaderSpec
from shardloader.loader.stream import BatchStream, Engine
from shardloader.pipes.loops import Loop, Reading
from shardloader.plan.position import Position
from shardloader.plan.ranks import find_rank
from shardloader.plan.schedule import EpochSchedule, Slice, SliceSchedule, batches_in, split_slices


class Loader(pipes.IterPipe[Any]):
    steady_length = False
    drop_last = False  # tells `element_spec` that a short batch may come after those it has seen
    _is_source = _in_step = True

    def __init__(self, home: LoaderCursor) -> None:
        """`home` is the loader's own cursor, which only keeps the position."""
        self.spec, self._home = home.spec, home

    def __getstate__(self) -> dict[str, Any]:
        origin, here, _, exact = self._home.progress()
        saved = saved_loader(self.spec, here if exact else origin)
        return {**super().__getstate__(), "spec": None, "_home": None, "job": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        spec, position = restored_loader(state.pop("job"))
        vars(self).update(state, spec=spec, _home=LoaderCursor(spec, position))
        self._home.made_on_main = False  # the data service reads it on any thread

    def _division(self) -> tuple[int, int]:
        own = find_rank(self.spec.options.ranks, counting=True)[:2]
        return own if own[1] > 1 else self.spec.division

    def _begin_loop(self, loop: Loop, shuffled: bool, parts: int) -> int:
        home, options = self._home, self.spec.options
        world_size = find_rank(options.ranks, counting=True).world_size
        endless = options.total_steps is not None
        loop.readings[id(self)] = reading = Reading(origin=Position())
        follow = partial(home.follow, partial(_progress, loop, reading, world_size, endless))
        before = home.stream.position
        try:
            reading.origin = start = home.begin(shuffled, parts)
        except (ConfigError, CheckpointError) as error:
            loop.refuse(error)
            loop.on_restore.append(follow)
            return 0
        self._follow_changes(look=False)
        home.iterator.open &= start == before
        reading.skipped = sum(size * steps for size, steps in start.splits) // world_size
        follow()
        return start.epoch

    @property
    def _seeds_inline(self) -> bool:  # type: ignore[override]
        return self.spec.seeds_inline

    def tiers(self) -> Sequence[tuple[str, str]]:
        converter = self.spec.options.converter
        return [*self.spec.tiers(), ("pin", f"{converter.output}, pinning {converter.pinning}")]

    def extra_repr(self) -> str:
        options = self.spec.options
        return f"workers={options.workers}" + ", threads" * (options.executor == "threads")

    def __len__(self) -> int:
        reader = LoaderCursor(self.spec, Position(), watches=False)
        try:
            return reader.length()
        finally:
            reader.stream.close()

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[pipes.IterPipe[Any]]:
        groups = self._groups(count, epoch, multiple)
        parts = [Part(self, own, (n, count, epoch, multiple)) for n, own in enumerate(groups)]
        return parts if len(parts) > 1 else [self]

    def _groups(self, count: int, epoch: int, multiple: int) -> list[list[Slice]]:
        if not isinstance(schedule := self.spec.schedule, EpochSchedule):
            return []  # the order of steps is all that they are for
        engine = self._engine()
        slices, _ = engine.ask(partial(schedule.rest, Position(epoch)), epoch)
        self._keep(engine)
        return split_slices(slices, count, multiple) if slices else []

    def _close_spares(self) -> None:
        while spare := self._cache.get("spare"):
            spare.pop().stream.close()
        if engine := self._cache.pop("engine", None):
            engine.close()

    def _follow_changes(self, look: bool = True) -> None:
        """Keep no workers from before the user's last change. A loop has looked when it began."""
        if look:
            self._home.stream.if_idle(self._home.follow_changes)
        if self._cache.get("changes", 0) != self._home.changes:
            self._close_spares()
            self._cache["changes"] = self._home.changes

    def _saved_order(self) -> bool | str:
        """The loader's `Rules`, as a state holds them. An unshuffled loader whose tail is "repeat"
        saves `OLD_ORDER`, which stands for that tail."""
        return self.spec.saved_order() or self.spec.options.ranks.tail == "repeat"

    def _use_order(self, order: object) -> None:
        self._use_spec(
            self.spec.in_order(order).with_tail("repeat" if order is OLD_ORDER else None)
        )

    def _use_spec(self, spec: LoaderSpec) -> None:
        if spec is not self.spec:
            self._close_spares()
            self.spec = spec

    def _engine(self) -> Engine:
        self._follow_changes()
        spare: Engine | None = self._cache.pop("engine", None)
        if spare is None or spare.workers.closed or spare.spec is not self.spec:
            return Engine(self.spec, find_rank(self.spec.options.ranks))
        return spare

    def _keep(self, engine: Engine) -> None:
        """Splits that are read one after another share workers, cache and the open window."""
        if self._cache.setdefault("engine", engine) is not engine:
            engine.close()

    def _reader(self, start: Position) -> LoaderCursor:
        spare: list[LoaderCursor] = self._cache.setdefault("spare", [])
        reader = spare.pop() if spare else LoaderCursor(self.spec, start, watches=False)
        reader.use(self.spec)
        reader.move_to(start)
        reader.made_on_main = self._home.made_on_main
        return reader

    class Cursor(pipes.Cursor[Any]):
        pipe: "Loader"

        def start(self) -> None:
            loop, self.trail = self._scope.loop, None
            self.reading = reading = loop and loop.readings.get(id(self.pipe))
            start = Position(self.epoch)
            if reading:
                if reading.shift is None:
                    reading.shift = reading.origin.epoch - self.epoch
                start, self.trail = Position(max(self.epoch + reading.shift, 0)), loop.trail
                reading.origin = reading.origin or start
                start = reading.origin if reading.origin.epoch == start.epoch else start
                reading.next_epoch = max(reading.next_epoch, start.epoch + 1)
            self.pipe._follow_changes(look=not reading)
            self.reader, self.loader_epoch = self.pipe._reader(start), start.epoch
            self.stream = self.reader.stream
            direct = partial(self.stream.next, self.reader.before_batch)
            self.take = self.reader.__next__ if self.pipe._seeds_inline else direct
            self.run: object = None  # the one that is being delivered
            self.known, self.since = start, 0
            self.on_close(partial(_release, self.reader, self.pipe._cache["spare"]))

        def next(self) -> Any:
            if not self.reading:
                if not self.delivered:
                    home, key = self.pipe._home, object()
                    home.pipe_cursors[key] = home.progress().position
                    self.on_close(partial(home.pipe_cursors.pop, key))
                return next(self.reader)
            batch = self.take()
            now = self.stream.current
            if now is self.run and now.ready:  # to work out a position takes longer than the rest
                self.since += 1
            else:
                self.run, self.known, self.since = now, now.position, 0
            self.reading.latest = mark = self.known, self.since
            if self.trail is not None:
                self.trail.append(mark)
            return batch

        def _ready(self) -> int:
            return len(self.stream.current.ready)

        def _failed(self, error: Exception) -> None:
            if self.trail is not None:  # the error takes an element's place
                self.trail.append((self.stream.position, 0))
            super()._failed(error)

        def get_state(self) -> dict[str, Any]:
            return {"position": self.reader.state_dict()}

        def set_state(self, state: dict[str, Any]) -> None:
            self.reader.load_state_dict(state["position"])
            self.reader.stream.epoch = self.loader_epoch
            if self.reading:
                self.reading.latest = self._scope.loop.reached = self.stream.position, 0
                self.pipe._home.use(self.reader.spec)

        def buffers(self) -> Sequence[BufferStats]:
            return self.reader.stream.stats().buffers


def _progress(loop: Loop, reading: Reading, world_size: int, endless: bool) -> Progress:
    """How far a loop over a pipe has brought a loader that it reads."""
    origin, exact = reading.origin, loop.trail is not None
    here, since = (loop.reached if exact else reading.latest) or (origin, 0)
    if since:
        window = here.window and (here.window[0], here.window[1] + since)
        here = here.advanced(here.splits[-1][0], since, window)
    if loop.finished and not endless:
        epoch = here.epoch + bool(here.splits) if exact and loop.reached else reading.next_epoch
        return Progress(origin, Position(epoch), loop.taken)
    if exact or loop.finished or not loop.taken:
        return Progress(origin, here if exact or loop.finished else origin, loop.taken)
    within = Position(reading.next_epoch - 1, ((world_size, loop.taken),))
    return Progress(origin, within, loop.taken, exact=False)


def _release(reader: LoaderCursor, spare: list[LoaderCursor]) -> None:
    """After a whole pass the pipe keeps the workers and their cache, for `repeat` to go on with."""
    if reader.stream.finished and not spare:
        spare.append(reader)
    else:
        reader.stream.close()


class Part(pipes.IterPipe[Any]):
    """A split of a loader: some slices of one epoch."""

    _is_source = True

    def __init__(self, loader: Loader, portions: Sequence[Slice], origin: tuple[int, ...]) -> None:
        """`origin` is its place among the splits, and the arguments of `split`."""
        self.loader, self._portions = loader, tuple(portions)
        self._origin, self._order = origin, loader._saved_order()

    @property
    def portions(self) -> tuple[Slice, ...]:
        """They are cut again once a state has given the loader another order."""
        if self._origin and self._order != (order := self.loader._saved_order()):
            place, *arguments = self._origin
            if place >= len(groups := self.loader._groups(*arguments)):
                raise CheckpointError(f"in the state's order there is no split number {place}")
            self._portions, self._order = tuple(groups[place]), order
        return self._portions

    def __getstate__(self) -> dict[str, Any]:
        portions = list(map(tuple, self.portions))
        return {**super().__getstate__(), "_portions": None, "portions": portions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_origin": (), **state, "_portions": _slices(state["portions"])})

    def _saved_order(self) -> bool | str:
        return self.loader._saved_order()

    def _use_order(self, order: object) -> None:
        self.loader._use_order(order)

    @property
    def _split(self) -> tuple[int, ...]:  # type: ignore[override]
        return self._origin[:1]

    @property
    def _seeds_inline(self) -> bool:  # type: ignore[override]
        return self.loader._seeds_inline

    def _division(self) -> tuple[int, int]:
        return self.loader._division()

    def _describe_settings(self) -> str:
        return described_slices(own._asdict() for own in self.portions)

    def extra_repr(self) -> str:
        first = self.portions[0]
        return f"epoch {first.epoch} from window {first.window}, batch {first.first}"

    def __len__(self) -> int:
        if self.portions[0].last is None or self.loader.spec.options.on_error == "skip":
            return super().__len__()
        return batches_in(self.portions)

    class Cursor(pipes.Cursor[Any]):
        pipe: "Part"

        def start(self) -> None:
            self.schedule = SliceSchedule(self.pipe.portions)
            self.stream: BatchStream | None = None

        def next(self) -> Any:
            if self.stream is None:
                loader, start = self.pipe.loader, Position(self.pipe.portions[0].epoch)
                engine = loader._engine()
                self.stream = BatchStream(loader.spec, self.schedule, start, engine)
                self.on_close(partial(_release_engine, loader, engine, self.stream))
            return self.stream.next()

        def get_state(self) -> dict[str, Any]:
            left = self.schedule.rest(self.stream.position if self.stream else Position())
            return {"left": [tuple(part) for part in left]}

        def set_state(self, state: dict[str, Any]) -> None:
            self.schedule = SliceSchedule(_slices(state["left"]))


def _slices(stored: Sequence[Any]) -> tuple[Slice, ...]:
    return tuple(Slice(*fields) for fields in upgraded_slices(stored))


def _release_engine(loader: Loader, engine: Engine, stream: BatchStream) -> None:
    if engine.workers.closed:  # after an error, the stream may have made another
        stream.close()
    else:
        stream.stop()
        loader._keep(engine)
