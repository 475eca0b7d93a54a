"""`debug.profile`, and the `Profile` that it gives."""

import copy
import json
import os
from collections import deque
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from shardloader.debug.profiling.advice import advise
from shardloader.debug.profiling.page import page
from shardloader.debug.profiling.recorder import LoaderRecorder, PipeRecorder, Recorder
from shardloader.debug.profiling.report import Report, Stage
from shardloader.debug.profiling.text import as_text
from shardloader.debug.profiling.trace import chrome_trace
from shardloader.errors import ConfigError
from shardloader.execution.folding import fold
from shardloader.memory import available_cores
from shardloader.pipes import Cursor
from shardloader.pipes.kinds import as_iter
from shardloader.samplers.arguments import whole_number


def profile(pipe_or_loader: Any, steps: int | None = None, *, live: bool = False) -> "Profile":
    """Time every stage, over one pass or its first `steps`.

    A loader is read through a twin with workers of its own, and stays where it is. With `live`,
    nothing is read yet: iterate over the profile in your training loop, in place of what it wraps.
    """
    subject, limit = pipe_or_loader, None if steps is None else whole_number(steps, "steps")
    if isinstance(subject, Cursor):
        raise ConfigError("a cursor is timed from when it is opened; pass its pipe, `cursor.pipe`")
    recorder: Recorder
    epoch = None
    if not hasattr(type(subject), "_probe"):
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
    """Where the time went. `debug.profile` makes one; a live one may be read at any moment."""

    def __init__(self, recorder: Recorder, wrapped: Any) -> None:
        self._recorder, self._wrapped = recorder, wrapped

    def __iter__(self) -> Iterator[Any]:
        """What iterating over the pipe or the loader would give."""
        self._check_live()
        return self._recorder.watch(None)

    def epoch(self, epoch: int) -> Iterator[Any]:
        """What `pipe.cursor(epoch)` would give, or the loader after `set_epoch(epoch)`."""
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
        return self._recorder.report().steps

    @property
    def seconds(self) -> float:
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
        """One page that needs no network and no script. With `path`, it is also written there."""
        return _written(page(*self._advised(), self._recorder.log.spans), path)

    def to_chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """JSON for Perfetto, with a track for each worker. With `path`, it is also written."""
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
