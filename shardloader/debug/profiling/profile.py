"""`debug.profile`, and the `Profile` that it gives."""

import copy
import json
import os
from collections import deque
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from shardloader.arguments import whole_number
from shardloader.debug.profiling.advice import advise
from shardloader.debug.profiling.page import page
from shardloader.debug.profiling.recorder import LoaderRecorder, PipeRecorder, Recorder
from shardloader.debug.profiling.report import Report, Stage
from shardloader.debug.profiling.text import as_text
from shardloader.debug.profiling.trace import chrome_trace
from shardloader.errors import ConfigError
from shardloader.execution.tracebacks import fold
from shardloader.loader.dataset_loader import DatasetLoader
from shardloader.memory.host import available_cores
from shardloader.pipes import Cursor
from shardloader.pipes.kinds import as_iter


def profile(pipe_or_loader: Any, steps: int | None = None, *, live: bool = False) -> "Profile":
    """Time every stage of a pipe or a loader, to find what limits its speed.

    Args:
        pipe_or_loader: What to time. Unless `live` is set, a loader is read through a copy with
            workers of its own, and keeps its position.
        steps: How many elements to time; by default one pass.
        live: Whether to time your training loop too. Nothing is read yet: iterate over the
            profile in place of the pipe or the loader.

    Returns:
        A `Profile`. Print it to see the times, the bottleneck and the advice.

    Raises:
        ConfigError: `pipe_or_loader` is neither of these, or `steps` is not a positive integer.

    Example:
        >>> profile = debug.profile(sl.load("shards", 8), steps=10)
        >>> profile.steps
        10
    """
    subject, limit = pipe_or_loader, None if steps is None else whole_number(steps, "steps")
    if isinstance(subject, Cursor):
        raise ConfigError("a cursor is timed from when it is opened; pass its pipe, `cursor.pipe`")
    recorder: Recorder
    epoch = None
    if not isinstance(subject, DatasetLoader):
        recorder = PipeRecorder(as_iter(subject), limit, live)
    elif live:
        recorder = LoaderRecorder(subject, limit, live)
    else:
        twin, epoch = copy.copy(subject), subject.epoch
        twin.set_epoch(epoch + 1)  # forgets the position within the epoch, which may be its end
        recorder = LoaderRecorder(twin, limit, live)
    if not live:
        try:
            deque(recorder.watch(epoch), maxlen=0)
        except Exception as error:
            fold(error)
            raise
        finally:
            recorder.close()
    return Profile(recorder, subject if live else None)


class Profile:
    """Where the time went, as `debug.profile` returns it. Print it to see a report.

    A live profile is iterated in place of what it wraps, and may be printed at any moment.

    Example:
        >>> profile = debug.profile(sl.load("shards", 64), live=True)
        >>> for batch in profile:
        ...     pass  # train on it
        >>> "training loop" in profile.stages
        True
    """

    def __init__(self, recorder: Recorder, wrapped: Any) -> None:
        self._recorder, self._wrapped = recorder, wrapped

    def __iter__(self) -> Iterator[Any]:
        """What iterating over the pipe or the loader would give."""
        self._check_live()
        return self._recorder.watch(None)

    def epoch(self, epoch: int) -> Iterator[Any]:
        """Iterate over a chosen epoch of a live profile.

        Args:
            epoch: Counted from 0.

        Returns:
            What `pipe.cursor(epoch)` would give, or the loader after `set_epoch(epoch)`.

        Raises:
            ConfigError: The profile is not live.

        Example:
            >>> profile = debug.profile(pipes.iterable(range(3)), live=True)
            >>> list(profile.epoch(1))
            [0, 1, 2]
        """
        self._check_live()
        return self._recorder.watch(epoch)

    def __len__(self) -> int:
        if self._wrapped is None:
            raise TypeError("only a live profile has a len(); see `.steps`")
        return len(self._wrapped)

    def __bool__(self) -> bool:
        return True

    @property
    def steps(self) -> int:
        """The number of elements or batches that were timed."""
        return self._recorder.report().steps

    @property
    def seconds(self) -> float:
        """The time that those steps took."""
        return self._recorder.report().seconds

    @property
    def startup_seconds(self) -> float:
        """The part of `seconds` spent opening cursors and waiting for workers to start."""
        return self._recorder.report().startup_seconds

    @property
    def stages(self) -> dict[str, Stage]:
        """By their names in the graph, inputs first. A live profile ends with "training loop"."""
        return {stage.name: stage for stage in self._recorder.report().rows}

    @property
    def bottleneck(self) -> Stage | None:
        """The stage that sets the pace, or None before the first step."""
        return self._recorder.report().bottleneck

    @property
    def advice(self) -> list[str]:
        """What to change, the most important first."""
        return self._advised()[1]

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Make a report as one web page, which needs no network and no script.

        Args:
            path: A file to write it to.

        Returns:
            The page's HTML.

        Raises:
            OSError: The file cannot be written.

        Example:
            >>> page = debug.profile(sl.load("shards", 64)).to_html("profile.html")
        """
        return _written(page(*self._advised(), self._recorder.log.spans), path)

    def to_chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """Make a timeline for Perfetto or `chrome://tracing`, with a track for each worker.

        Args:
            path: A file to write it to.

        Returns:
            The trace's JSON text.

        Raises:
            OSError: The file cannot be written.

        Example:
            >>> trace = debug.profile(sl.load("shards", 64)).to_chrome_trace("trace.json")
        """
        trace = chrome_trace(self._recorder.report(), self._recorder.log)
        return _written(json.dumps(trace), path)

    def __repr__(self) -> str:
        return as_text(*self._advised())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        style = "width:100%;height:900px;border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.to_html())}"></iframe>'

    def _advised(self) -> tuple[Report, list[str]]:
        report = self._recorder.report()
        return report, advise(report, self._recorder.loaders, available_cores())

    def _check_live(self) -> None:
        if self._wrapped is None:
            raise ConfigError("this profile has been run; to wrap a training loop, pass live=True")


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text
