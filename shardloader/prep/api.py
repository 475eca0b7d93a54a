"""`prepare`: the one entrance for Python, the command and the script."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardloader.errors import ConfigError
from shardloader.prep.result import Prepared
from shardloader.prep.settings import Encoding, Layout, Reading, as_names, as_outputs, as_types

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


def prepare(
    inputs: Paths | Mapping[str, Paths],
    out: PathLike,
    *,
    tokenize: str | Iterable[str] | Mapping[str, str] | None = None,
    tokenizer: PathLike | None = None,
    vocab_size: int | None = None,
    keep_text: bool = False,
    classes: str | Iterable[str] | None = None,
    like: PathLike | None = None,
    max_length: int | None = None,
    fields: str | Iterable[str] | None = None,
    types: Mapping[str, Any] | None = None,
    fill: Mapping[str, Any] | None = None,
    split: Mapping[str, float] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    shard_size: int | str = "32MB",
    format: str = "npz",
    overwrite: bool = False,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quotes: bool | None = None,
    skip_lines: int | None = None,
    names: Iterable[str] | None = None,
    decimal: str | None = None,
    keep_blank: bool = False,
    allow_pickle: bool = False,
    workers: int | None = None,
    progress: bool | None = None,
) -> Prepared:
    """Turn text, JSON, CSV, Parquet, Arrow or NumPy files into a folder of shards.

    `inputs` is a file, folder, glob or URL, a list of them, or `{"src": ..., "tgt": ...}` for
    files that match line by line. `tokenize="text:ids"` stores the field `text` as token ids, by
    `tokenizer`: "words" (the default), "bytes", a tokenizer.json or a Hugging Face name.
    `classes` names fields to store as int64 labels. `like` is an earlier corpus whose vocabulary,
    classes and types to reuse. `split={"train": 0.9, "val": 0.1}` makes a folder for each.

    The other keywords are the flags of `shardloader prep --help`, and errors name them as flags.
    An interrupted run leaves nothing that `load` accepts, and the same call finishes it.
    """
    # These bring pyarrow, which `import shardloader` must not.
    from shardloader.prep.pipeline import Pipeline
    from shardloader.prep.request import Request
    from shardloader.prep.running import Threads
    from shardloader.prep.saved import read_saved

    for name, value in {"types": types, "fill": fill, "split": split}.items():
        if not isinstance(value, Mapping | None):
            raise ConfigError(f"{name} must be a dict by name, not {value!r}")
    if "://" in os.fspath(out) or not os.fspath(out):
        raise ConfigError(f"--out must be a local folder, not {out!r}; upload it afterwards")
    reading = Reading(
        input_format=input_format,
        encoding=encoding,
        delimiter=delimiter,
        quotes=quotes,
        skip_lines=skip_lines,
        names=as_names(names),
        decimal=decimal,
        keep_blank=keep_blank,
        allow_pickle=allow_pickle,
        fields=as_names(fields),
    )
    asked = Encoding(
        tokenize=as_outputs(tokenize),
        tokenizer=None if tokenizer is None else os.fspath(tokenizer),
        vocab_size=vocab_size,
        keep_text=keep_text,
        classes=as_names(classes),
        max_length=max_length,
        types=as_types(types or {}),
        fill=dict(fill or {}),
    )
    layout = Layout(format, dict(split or {}), shuffle, seed, shard_size)
    request = Request(
        reading, asked, None if like is None else read_saved(Path(os.path.expanduser(like)))
    )
    with Threads(workers) as threads:
        try:
            return Pipeline(request, layout, threads, progress).run(
                inputs, Path(os.path.expanduser(out)), overwrite
            )
        except OSError as error:
            error.add_note(f"nothing in {out} was lost; put that right and run it again")
            raise
