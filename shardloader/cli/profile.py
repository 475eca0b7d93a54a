"""`shardloader profile`."""

import argparse
import importlib
import os
import re
import sys
import time
from contextlib import ExitStack
from typing import Any

from shardloader.cli import flags
from shardloader.cli.output import printable
from shardloader.errors import ConfigError

_FUNCTION = re.compile(r"([^\W\d][\w.]*):([^\W\d]\w*)")
_BATCH_SIZE = 64
_LONGEST_STEP_MS = 3_600_000
_SHARD_FLAGS = ("buckets", "by", "workers", "fields", "allow_pickle", "no_shuffle")
_EXAMPLES = """\
examples:
  shardloader profile shards --batch-size 64 --html profile.html
  shardloader profile train:make_pipe --steps 500 --step-ms 40 --trace trace.json"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "profile",
        help="time each stage of loading, and say what to change",
        description="Read one epoch of shards, or of the pipe or loader that a function returns.\n"
        "Show where the time goes, and what to change.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a folder, file, glob, URL or module:function")
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help=f"rows a batch (default: {_BATCH_SIZE} for shards; a pipe is read as it is)",
    )
    add("--steps", type=int, metavar="N", help="stop after this many batches")
    add("--step-ms", type=float, metavar="MS", help="pause after each batch, as training would")
    add("--html", metavar="FILE", help="write the profile as one self-contained page")
    add("--trace", metavar="FILE", help="write a Chrome trace, for Perfetto")
    add("--buckets", type=int, metavar="N", help="for ragged rows (default: 10; 0 for none)")
    add(
        "--by",
        type=flags.comma_list,
        metavar="A,B",
        help="bucket by these (default: the first ragged)",
    )
    add(
        "--workers",
        type=_workers,
        metavar="D,B",
        help="dataset and batch processes, 0, auto or processes",
    )
    add("--no-shuffle", action="store_true", help="read rows in their stored order")
    flags.add_field_choice(parser)


def _workers(text: str) -> tuple[int, int] | str:
    if text in ("auto", "processes"):
        return text
    if not (found := re.fullmatch(r"(\d+), *(\d+)", "0,0" if text == "0" else text)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither 0 nor two numbers such as 1,4, nor auto or processes"
        )
    return int(found[1]), int(found[2])


def run(args: argparse.Namespace) -> None:
    from itertools import islice

    from shardloader import debug

    _check(args)
    first = args.sources[0]
    named = None if len(args.sources) > 1 or os.path.exists(first) else _FUNCTION.fullmatch(first)
    subject = _from_function(named[1], named[2], args) if named else _from_shards(args)
    with ExitStack() as stack:
        stack.callback(getattr(subject, "close", lambda: None))
        profile = debug.profile(subject, args.steps, live=bool(args.step_ms))
        if args.step_ms:
            for _ in islice(profile, args.steps):
                time.sleep(args.step_ms / 1000)
    for path, write in ((args.html, profile.to_html), (args.trace, profile.to_chrome_trace)):
        if path:
            write(path)
    print(profile)
    for path in filter(None, (args.html, args.trace)):
        print(f"wrote {printable(path)}")


def _check(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after the whole run."""
    for flag, path in (("--html", args.html), ("--trace", args.trace)):
        if path is None:
            continue
        if not path or os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
            raise ConfigError(f"{flag} needs a file in a folder that exists, not {path!r}")
        if os.path.realpath(path) in map(os.path.realpath, args.sources):
            raise ConfigError(f"{flag} would overwrite the source {path!r}; name another file")
    if args.html and args.trace and os.path.realpath(args.html) == os.path.realpath(args.trace):
        raise ConfigError("--html and --trace name the same file; give each its own")
    if args.step_ms is not None and not 0 <= args.step_ms <= _LONGEST_STEP_MS:
        raise ConfigError(f"--step-ms must be from 0 to {_LONGEST_STEP_MS:,}, not {args.step_ms}")


def _from_function(module: str, name: str, args: argparse.Namespace) -> Any:
    from shardloader import DatasetLoader
    from shardloader.pipes import IterPipe, MapPipe

    for flag in _SHARD_FLAGS:
        if getattr(args, flag) is not None and getattr(args, flag) is not False:
            raise ConfigError(f"--{flag.replace('_', '-')} is for shards; set it in {name}()")
    sys.path.insert(0, os.getcwd())  # as under `python -m`
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"{module}:{name} is no file, and there is no module {module}") from None
    if found is None:
        raise ConfigError(f"the module {module} has no {name}")
    subject = _call(found, name, args) if callable(found) else found
    if not isinstance(subject, IterPipe | MapPipe | DatasetLoader):
        kind = type(subject).__name__
        raise ConfigError(f"{module}:{name} must give a pipe or a loader, not {kind}")
    if args.batch_size is None:
        return subject
    if isinstance(subject, DatasetLoader):
        raise ConfigError(f"{name} gives a loader; for --batch-size, it must take `batch_size`")
    return subject.batch(args.batch_size, list)


def _call(function: Any, name: str, args: argparse.Namespace) -> Any:
    """Call the user's function. If it takes `batch_size`, pass that, and clear the flag."""
    from inspect import signature

    wanted, given = signature(function), {}
    if args.batch_size is not None and "batch_size" in wanted.parameters:
        given["batch_size"], args.batch_size = args.batch_size, None
    try:
        wanted.bind(**given)
    except TypeError as error:
        raise ConfigError(f"{name} can be given only --batch-size, but is {error}") from None
    return function(**given)


def _from_shards(args: argparse.Namespace) -> Any:
    import shardloader as sl
    from shardloader.formats.info import ReadOptions
    from shardloader.formats.shards import describe
    from shardloader.formats.storage.listing import list_shards

    reading = ReadOptions(args.fields and tuple(args.fields), allow_pickle=args.allow_pickle)
    infos = (describe(shard.path, reading) for shard in list_shards(args.sources))
    schema = next((info.schema for info in infos if info.rows), {})
    by = args.by or [name for name, field in schema.items() if field.kind == "ragged"][:1]
    size = _BATCH_SIZE if args.batch_size is None else args.batch_size
    buckets = (10 if by else 0) if args.buckets is None else args.buckets
    return sl.load(
        args.sources,
        sl.Buckets(size, buckets, by=tuple(by) or None) if buckets else size,
        fields=args.fields,
        shuffle=not args.no_shuffle,
        workers=args.workers or "auto",
        allow_pickle=args.allow_pickle,
    )
