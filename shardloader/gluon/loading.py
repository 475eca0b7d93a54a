"""`gluonnlp.data.loading`, and the datasets that GluonNLP programs take from MXNet."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import shardloader
from shardloader import ArrayDataset, NumpyDataset, SimpleDataset, legacy, pickles
from shardloader.collate.file_window import FileContext
from shardloader.gluon.mode import NumpyMode
from shardloader.gluon.twins import numpy_twin
from shardloader.loader.spec import LoaderSpec
from shardloader.plan.position import Position

__all__ = ["ArrayDataset", "DatasetLoader", "NumpyDataset", "SimpleDataset"]


class DatasetLoader(shardloader.DatasetLoader):
    """GluonNLP's `DatasetLoader`, for programs that were written for it.

    It has the methods of `shardloader.DatasetLoader`, and differs from it only in the default
    `output` and in the argument of `dataset_fn`.

    Args:
        file_patterns: Globs or paths in one string, joined by commas. The matches are sorted.
        file_sampler: The order of the files: `"sequential"`, `"random"`, or a sampler of indices.
        dataset_fn: A function from a list of paths to a dataset. With no dataset workers and a
            `circle_length` of 1, it gets one path and not a list.
        batch_sampler_fn: A function from a dataset to lists of row numbers. It is required.
        dataset_params: Keyword arguments for `dataset_fn`.
        batch_sampler_params: Keyword arguments for `batch_sampler_fn`.
        batchify_fn: A function from a list of rows to a batch. By default rows are stacked.
        num_dataset_workers: The processes that load files; 0 loads them in this one.
        num_batch_workers: The processes that make batches; 0 makes them in this one.
        pin_memory: Whether batches come in page-locked memory.
        circle_length: The files that make one dataset.
        *args: The further arguments of `shardloader.DatasetLoader`, from `dataset_prefetch` on.
        output: `"mxnet"`, `"numpy"`, `"torch"` or `"jax"`.
        **kwargs: Its other keyword arguments.

    Raises:
        ConfigError: An argument cannot work, no file matches, or MXNet is not installed.

    Example:
        >>> from shardloader.gluon.loading import DatasetLoader, NumpyDataset
        >>> np.save("part-0.npy", np.ones((8, 2), "float32"))
        >>> loader = DatasetLoader("part-*.npy", "random", NumpyDataset, sl.Rows(4))
        >>> [batch.shape for batch in loader]
        [(4, 2), (4, 2)]
    """

    def __init__(
        self,
        file_patterns: Any,
        file_sampler: Iterable[int] | Literal["sequential", "random"],
        dataset_fn: Callable[..., Any] | None = None,
        batch_sampler_fn: Callable[..., Iterable[Any]] | None = None,
        dataset_params: dict[str, Any] | None = None,
        batch_sampler_params: dict[str, Any] | None = None,
        batchify_fn: Callable[[list[Any]], Any] | None = None,
        num_dataset_workers: int = 0,
        num_batch_workers: int = 0,
        pin_memory: bool = False,
        circle_length: int = 1,
        *args: Any,
        output: str = "mxnet",
        **kwargs: Any,
    ) -> None:
        if callable(dataset_fn) and num_dataset_workers == 0 and circle_length == 1:
            dataset_fn = _GivenBarePath(dataset_fn)
        if callable(batchify_fn):
            batchify_fn = numpy_twin(batchify_fn, marked=output == "mxnet")
        super().__init__(
            file_patterns,
            file_sampler,
            dataset_fn,
            batch_sampler_fn,
            dataset_params,
            batch_sampler_params,
            batchify_fn,
            num_dataset_workers,
            num_batch_workers,
            pin_memory,
            circle_length,
            *args,
            output=output,
            **kwargs,
        )

    def _start(self, spec: LoaderSpec, position: Position | None = None) -> None:
        spec.context = _ContextInMode(**vars(spec.context))
        super()._start(spec, position)


@dataclass(frozen=True)
class _GivenBarePath:
    fn: Callable[..., Any]

    def __call__(self, paths: list[str], /, **params: Any) -> Any:
        return self.fn(paths[0], **params)

    def __str__(self) -> str:
        return getattr(self.fn, "__name__", None) or str(self.fn)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("given bare path", pickles.by_public_name(self.fn))


class _ContextInMode(FileContext):
    """Sets a worker's MXNet mode before the user's functions, which may hold arrays, are loaded."""

    unpickled_first = NumpyMode()  # in the loader's own pickle

    def __reduce__(self) -> tuple[Any, ...]:
        return _after, (NumpyMode(), FileContext(**vars(self)))


def _after(mode: NumpyMode, context: FileContext) -> FileContext:
    return context


legacy.add_old_names(__name__)
