"""The `shardloader` command. It parses the arguments, and prints a user's mistake as one line.

Each subcommand is a module with `add_parser(subparsers)` and `run(args) -> int | None`. It imports
what it needs inside `run`, so that `--help` is quick.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from shardloader import __version__
from shardloader.cli import index, inspect, prep, profile, serve, verify
from shardloader.cli.output import printable
from shardloader.errors import ShardloaderError
from shardloader.wording import COMMAND

_MODULES = (index, inspect, prep, profile, serve, verify)
_COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}
_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141
_EXAMPLE = """\
example:
  shardloader prep reviews.csv --out shards --tokenize text:ids --classes label
  shardloader inspect shards

`shardloader COMMAND --help` explains each command."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: {printable(message)}; see `{self.prog} --help`\n")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="shardloader", description="Make, check and serve training data.", epilog=_EXAMPLE
    )
    parser.add_argument("--version", action="version", version=f"shardloader {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for command in _MODULES:
        command.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # field names, on an ASCII terminal
    parser = _build_parser()
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if args.command is None:
        parser.print_help()
        return _MISUSED
    before = COMMAND.set(args.command)
    try:
        status = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (ShardloaderError, OSError) as error:
        print(f"shardloader {args.command}: {_one_line(error)}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        print(f"shardloader {args.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    finally:
        COMMAND.reset(before)
    return int(status or 0)


def _one_line(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError):
        if error.strerror:
            text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        notes = getattr(error, "__notes__", [])
        text = "; ".join([text, *(note for note in notes if "\n" not in note)])
    return printable(" ".join(text.split("\n")))
