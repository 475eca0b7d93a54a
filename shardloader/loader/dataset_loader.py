"""DatasetLoader: the handle that a training loop iterates."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from shardloader.arguments import whole_number
from shardloader.collate.file_dataset import open_numpy_files
from shardloader.collate.file_window import FileContext
from shardloader.collate.global_arrays import check_joining
from shardloader.columns.kernel import NATIVE
from shardloader.errors import ConfigError, ShardloaderError
from shardloader.loader.bare_in_lightning import check_lightning
from shardloader.loader.cursor import IteratorState, LoaderCursor
from shardloader.loader.file_reader import FileSpec, find_files
from shardloader.loader.pickling import restored_loader, saved_loader
from shardloader.loader.spec import LoaderSpec, OnError, Options
from shardloader.loader.stats import LoaderStats
from shardloader.outputs.output import Converter
from shardloader.plan.position import Position
from shardloader.plan.ranks import Ranks, checked_ranks
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.steps.settings import Steps
from shardloader.plan.steps.stages import at_step
from shardloader.samplers import RandomSampler, SequentialSampler

if TYPE_CHECKING:
    from shardloader.loader.pipe import Loader

T = TypeVar("T")


class DatasetLoader:
    """A loader: each loop over it is an epoch of batches. `sl.load` is the usual way to make one.

    Call the class itself to read files with your own functions. Dataset workers turn files into
    datasets and choose each batch's rows, and batch workers put the batches together.

    Args:
        file_patterns: Globs or paths in one string, joined by commas. The matches are sorted.
        file_sampler: The order of the files: `"sequential"`, `"random"`, or a sampler of indices.
        dataset_fn: A function from a list of paths to a dataset. By default it opens NumPy files.
        batch_sampler_fn: A function from a dataset to lists of row numbers, or a recipe such as
            `sl.Rows(32)`. It is required.
        dataset_params: Keyword arguments for `dataset_fn`.
        batch_sampler_params: Keyword arguments for `batch_sampler_fn`.
        batchify_fn: A function from a list of rows to a batch. By default rows are stacked.
        num_dataset_workers: The processes that load files; 0 loads them in this one.
        num_batch_workers: The processes that make batches; 0 makes them in this one.
        pin_memory: Whether batches come in page-locked memory.
        circle_length: The files that make one dataset.
        dataset_prefetch: The datasets to load ahead; by default one for each dataset worker.
        batch_prefetch: The batches to make ahead; by default the loader chooses.
        dataset_cached: Whether to keep loaded datasets for later epochs.
        num_max_dataset_cached: The most datasets to keep. `dataset_cached` needs at least 1.
        seed: Decides the order, and the draws in your functions. All ranks need the same.
        ranks: This process among several, or `"auto"` to find that from the launcher. With None
            this loader gives every batch. A job of several processes must pass it, unless
            `file_sampler` divides the files.
        output: `"numpy"`, `"torch"`, `"jax"` or `"mxnet"`.
        device: Where to move the batches.
        on_error: `"skip"` leaves out, logs and counts what cannot be read.
        timeout: The seconds that one task may take.
        memory_budget: The bytes of the cache and the prefetch together.

    Raises:
        ConfigError: An argument cannot work, or no file matches.

    Example:
        >>> np.savez("part-0.npz", x=np.ones((8, 2)), y=np.arange(8))
        >>> loader = sl.DatasetLoader("part-*.npz", "random", batch_sampler_fn=sl.Rows(4))
        >>> [y.tolist() for x, y in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7]]
    """

    batch_sampler = None  # Lightning reads it of whatever has a `sampler`

    def __init__(
        self,
        file_patterns: Any,
        file_sampler: Iterable[int] | Literal["sequential", "random"],
        dataset_fn: Callable[..., Any] | None = None,
        batch_sampler_fn: Callable[..., Iterable[Any]] | None = None,
        dataset_params: Mapping[str, Any] | None = None,
        batch_sampler_params: Mapping[str, Any] | None = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_dataset_workers: int = 0,
        num_batch_workers: int = 0,
        pin_memory: bool = False,
        circle_length: int = 1,
        dataset_prefetch: int | None = None,
        batch_prefetch: int | None = None,
        dataset_cached: bool = False,
        num_max_dataset_cached: int = 0,
        *,
        seed: int = 0,
        ranks: Ranks | Literal["auto"] | EllipsisType | None = ...,
        output: str = "numpy",
        device: Any = None,
        on_error: OnError = "raise",
        timeout: float | None = None,
        memory_budget: int | None = None,
    ) -> None:
        files = find_files(file_patterns)
        workers = (
            whole_number(num_dataset_workers, "num_dataset_workers", 0),
            whole_number(num_batch_workers, "num_batch_workers", 0),
        )
        options = Options(
            seed=seed,
            ranks=checked_ranks(ranks),
            converter=Converter(output, pin_memory, device),
            on_error=on_error,
            timeout=timeout,
            workers=workers,
            dataset_prefetch=workers[0] if dataset_prefetch is None else dataset_prefetch,
            batch_prefetch=batch_prefetch,
            memory_budget=memory_budget,
        )
        if batch_sampler_fn is None:
            raise ConfigError(
                "batch_sampler_fn is needed: a function, or a recipe like sl.Rows(32)"
            )
        check_callable(
            dataset_fn=dataset_fn, batch_sampler_fn=batch_sampler_fn, batchify_fn=batchify_fn
        )
        if isinstance(batch_sampler_fn, Recipe):
            batch_sampler_fn._check_as_sampler()
        context = FileContext(
            dataset_fn or open_numpy_files,
            dict(dataset_params or {}),
            batch_sampler_fn,
            dict(batch_sampler_params or {}),
            batchify_fn,
            on_error == "skip",
        )
        sampler = _checked_sampler(file_sampler, len(files), options.ranks)
        circle_length = whole_number(circle_length, "circle_length")
        least = 1 if dataset_cached else 0
        most_cached = least * whole_number(num_max_dataset_cached, "num_max_dataset_cached", least)
        self._start(FileSpec(options, context, files, sampler, circle_length, most_cached))

    def _start(self, spec: LoaderSpec, position: Position | None = None) -> None:
        if not NATIVE:
            warnings.warn(
                "shardloader's C kernel is not built, so batches are made by slower NumPy code; "
                "install a C compiler and reinstall shardloader",
                RuntimeWarning,
                stacklevel=3,
            )
        if (options := spec.options).converter.output == "jax":
            skip = options.on_error == "skip"
            check_joining(options.converter, options.ranks, spec.context, skip)
        self._cursor = LoaderCursor(spec, position or Position())
        self._stream = self._cursor.stream
        self._pipe: Loader | None = None
        self._copies: dict[Ranks, DatasetLoader] = {}
        self._closed = False

    @property
    def _spec(self) -> LoaderSpec:
        return self._cursor.spec

    @classmethod
    def _of(cls, spec: LoaderSpec) -> Self:
        loader = cls.__new__(cls)
        loader._start(spec)
        return loader

    def __iter__(self) -> Iterator[Any]:
        """An epoch from its start, or from a restored position. With a `total` of steps, the
        stream from the first step that is not wholly delivered."""
        return self._iterate(self._spec.options.converter)

    def _iterate(self, converter: Converter, start: Position | None = None) -> Iterator[Any]:
        self._check_open()
        cursor = self._cursor
        if start is not None:
            cursor.move_to(start)
        cursor.begin()
        self._stream.convert_with(converter)
        cursor.iterator.open, cursor.iterator = False, IteratorState()
        return _Pass(self)

    def __len__(self) -> int:
        """This rank's batches in this epoch, or with a `total` of steps in all of them."""
        return self._ask(self._cursor.length)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. Delivering an epoch's last batch moves it on."""
        self._stream.settled_position()
        return self._cursor.progress().position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Without this call, each loop leads to the next.

        With a `total` of steps there are no epochs, and this does nothing.

        Args:
            epoch: Counted from 0. A position that was just restored in that epoch is kept.

        Raises:
            ConfigError: `epoch` is not an integer of 0 or more.

        Example:
            >>> loader = sl.load("shards", 64, shuffle=True)
            >>> loader.set_epoch(5)
            >>> batches = list(loader)
            >>> loader.epoch
            6
        """
        if self._spec.options.total_steps is None:
            self._cursor.set_epoch(whole_number(epoch, "epoch", 0))

    def seek(self, step: int) -> None:
        """Go to the start of a step, without making any earlier batch.

        Args:
            step: Counted from 0. At `total`, the stream is over.

        Raises:
            ConfigError: The loader has no `sl.Steps(..., total=...)`, or no such step.

        Example:
            >>> loader = sl.load("shards", 8, steps=sl.Steps(4, total=100_000))
            >>> loader.seek(80_000)
        """
        steps = self._steps_with(step, "seek", beyond=1)
        self._cursor.find_rank_again()
        self._cursor.move_to(at_step(self._cursor.progress().origin, steps, int(step)))

    def trace(self, step: int) -> dict[str, Any]:
        """Say which rows all ranks get at a step. The loader's position stays as it is.

        Args:
            step: Counted from 0.

        Returns:
            Equally long arrays, with a value for each row in the order of delivery: `batch` (its
            place in the step), `source` (its name in a named mix, else its place), `file`, `row`
            (in that file) and `_index`.

        Raises:
            ConfigError: The loader has no `sl.Steps(..., total=...)`, or no such step.

        Example:
            >>> loader = sl.load({"x": np.arange(100)}, 2, steps=sl.Steps(2, total=1000))
            >>> loader.trace(3)["row"].tolist()
            [12, 13, 14, 15]
        """
        self._steps_with(step, "trace")
        position = self._stream.position
        return self._stream.ask(lambda rank, reader: reader.trace(position, int(step), rank))  # type: ignore[no-any-return]

    @property
    def sampler(self) -> "_Sampler":
        """What trainers such as Lightning call `set_epoch` on."""
        return _Sampler(self)

    def state_dict(self) -> dict[str, Any]:
        """Save the position after the last batch that was delivered.

        Any thread or signal handler may call this, at any moment.

        Returns:
            A small dict of JSON values, which any rank can load.

        Raises:
            CheckpointError: `pipe` is being read, and only its cursor knows the position.

        Example:
            >>> import json
            >>> saved = json.dumps(sl.load("shards", 64).state_dict())
        """
        return self._ask(self._cursor.state_dict)

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Make the next loop go on from a saved position, on this or another number of ranks.

        Args:
            state: What `state_dict` returned.
            allow_changes: Whether to accept shards of the same names and sizes whose checksums
                differ. With a `total` of steps it also accepts other weights, added sources, and
                another total, `batches_per_step` or recipe, from the next step on.

        Raises:
            CheckpointError: The state is damaged, or is of other data, other settings or a newer
                version.

        Example:
            >>> loader, resumed = (sl.load({"x": np.arange(6)}, 2) for _ in range(2))
            >>> first = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [batch["x"].tolist() for batch in resumed]
            [[2, 3], [4, 5]]
        """
        self._check_open()
        self._cursor.load_state_dict(state, allow_changes)
        if self._pipe is not None:
            self._pipe._use_spec(self._spec)

    def stats(self) -> LoaderStats:
        """Report what this rank has been given since the loader was made, and how fast.

        Returns:
            Totals that print as a short report. Among them are `batches`, `rows`,
            `rows_per_second`, `wait_seconds`, `padding_share`, `dropped_rows`, `skipped_rows`,
            `cache_hits`, `restarts` and, for a named mix, `sources`.

        Example:
            >>> loader = sl.load({"x": np.arange(10)}, 4)
            >>> batches = list(loader)
            >>> loader.stats().batches, loader.stats().rows
            (3, 10)
        """
        return self._stream.stats()

    @property
    def pipe(self) -> "Loader":
        """The loader as a pipe, to compose with others. It has workers of its own.

        A loop over it starts where the loader stands, and moves the loader on."""
        from shardloader.loader.pipe import Loader

        self._pipe = Loader(self._cursor) if self._pipe is None else self._pipe
        return self._pipe

    def close(self) -> None:
        """End the workers. Batches that were delivered stay valid, but no more can be read.

        Leaving a `with` block does the same.

        Example:
            >>> loader = sl.load("shards", 64)
            >>> batch = next(iter(loader))
            >>> loader.close()
        """
        self._cursor.end_finished_iterator()
        self._closed, self._cursor.iterator.open = True, False
        if self._pipe is not None:
            self._pipe._close_spares()
        for other in self._copies.values():
            other.close()
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin._start(self._spec, self._cursor.position)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return saved_loader(self._spec, self._cursor.position)

    def __setstate__(self, state: Any) -> None:
        self._start(*restored_loader(state))

    def __repr__(self) -> str:
        tiers = ", ".join(f"{name}: {text}" for name, text in self._spec.tiers())
        return f"<{type(self).__name__} at epoch {self._cursor.progress().position.epoch}; {tiers}>"

    def _steps_with(self, step: int, method: str, beyond: int = 0) -> Steps:
        self._check_open()
        if (steps := self._spec.options.steps) is None or steps.total is None:
            raise ConfigError(
                f"{method} needs one stream of numbered steps; pass "
                "steps=sl.Steps(batches_per_step, total=...) to sl.load"
            )
        if whole_number(step, "step", 0) >= steps.total + beyond:
            raise ConfigError(f"there is no step {step:,} in a run of total={steps.total:,}")
        return steps

    def _copy_for(self, ranks: Ranks) -> "DatasetLoader":
        """The same loader on other ranks, with a position of its own. It is closed with this."""
        self._check_open()
        if ranks not in self._copies:
            self._copies[ranks] = self._of(self._spec.on_ranks(ranks))
        return self._copies[ranks]

    def _check_open(self) -> None:
        if self._closed:
            raise ShardloaderError("the loader is closed; make a new one")

    def _ask(self, question: Callable[[], T]) -> T:
        try:
            return question()
        finally:
            if self._closed:  # the answer may have taken workers
                self._stream.close()


class _Pass:
    """An iterator over the rest of the loader's epoch. It keeps the loader alive."""

    def __init__(self, loader: DatasetLoader) -> None:
        self._loader, self._state, self._stream = loader, loader._cursor.iterator, loader._stream

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        while self._state.open:
            try:
                for batch in self._stream.current.take:  # as in the stream, without another call
                    return batch
            except IndexError:
                pass
            self._loader._cursor.call(self._stream.refill)
        if self._state.ended:
            raise StopIteration
        self._loader._check_open()
        raise ShardloaderError(
            "a newer iter() has taken over this loader, which has one position; "
            "make a second loader to read it in two places at once"
        )


class _Sampler:
    def __init__(self, loader: DatasetLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
        check_lightning(self._loader._cursor)


def check_callable(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ConfigError(f"{name} must be a function, not {function!r:.80}")


def _checked_sampler(sampler: Any, files: int, ranks: Ranks) -> Iterable[int]:
    named = {"sequential": SequentialSampler, "random": RandomSampler}
    if isinstance(sampler, str) and sampler in named:
        return named[sampler](files)  # type: ignore[no-any-return]
    if isinstance(sampler, str | Iterator) or not isinstance(sampler, Iterable):
        raise ConfigError(
            'file_sampler must be "sequential", "random", or file numbers that can be iterated '
            f"once an epoch, such as a SplitSampler; not {sampler!r:.80}"
        )
    if (parts := getattr(sampler, "num_parts", 1)) > 1 and ranks.world_size != 1:
        raise ConfigError(
            f"ranks and a file sampler of {parts} parts would split the data twice; "
            "give the sampler one part, or pass ranks=None"
        )
    return sampler
