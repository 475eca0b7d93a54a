"""`shardloader prep`."""

import argparse
import os
import re
from typing import Any

from shardloader.cli import flags
from shardloader.cli.output import print_pairs, printable, totals
from shardloader.errors import ConfigError
from shardloader.prep.result import Prepared
from shardloader.wording import counted

_ABOUT = """\
Turn text lines, JSON, JSON lines, CSV, TSV, Parquet, Arrow, .npy or .npz files,
compressed or not, into a folder of shards, or pack a folder of image or sound
files. If it is interrupted, run it again."""
_EXAMPLES = """\
examples:
  shardloader prep book.txt --out shards --tokenize text:ids
  shardloader prep train.csv --out train --tokenize text:ids --classes label --shuffle
  shardloader prep test.csv --out test --like train
  shardloader prep src=a.en tgt=a.de --out pairs --tokenize src --tokenize tgt \\
      --tokenizer google-t5/t5-small --split train=0.9,val=0.1
  shardloader prep chats.jsonl --out sft --chat messages \\
      --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --max-length 2048
  shardloader prep pairs.jsonl --out dpo --prompt prompt --completion chosen,rejected \\
      --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
  shardloader prep photos/ --out shards --split train=0.9,val=0.1 --stratify label"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "prep",
        help="turn text, tables and arrays into shards",
        usage="%(prog)s INPUT... --out DIR [options]",
        description=_ABOUT,
        epilog=_EXAMPLES,
        argument_default=argparse.SUPPRESS,  # the defaults are those of `prepare`
    )
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a file, folder, glob or URL; - for standard input; or NAME=FILE for each of "
        "several files that match line by line",
    )
    parser.add_argument("--out", "-o", required=True, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the corpus in DIR once the new is whole"
    )
    parser.add_argument("--workers", type=int, metavar="N", help="threads (default: all cores)")
    parser.add_argument("--quiet", "-q", action="store_true", help="no progress and no summary")
    _add_fields(parser.add_argument_group("fields"))
    _add_layout(parser.add_argument_group("shards"))
    _add_reading(parser.add_argument_group("reading, where the file does not settle it"))


def _add_fields(group: Any) -> None:
    add = group.add_argument
    names = {"type": flags.comma_list, "action": "extend"}
    add("--tokenize", **names, metavar="FIELD[:OUT]", help="store this text as token ids, as OUT")
    add("--prompt", metavar="FIELD", help="text or messages to store as ids, before --completion")
    add(
        "--completion",
        **names,
        metavar="FIELD",
        help="the answer, whose tokens alone count; chosen,rejected stores a pair",
    )
    add(
        "--chat",
        metavar="FIELD",
        help="store these messages through the tokenizer's chat template, as ids and loss_mask",
    )
    add(
        "--tokenizer",
        metavar="NAME",
        help="words (default), bytes, a tokenizer.json, or a name on the Hugging Face Hub",
    )
    add(
        "--eos",
        nargs="?",
        const=True,
        type=_token,
        metavar="TOKEN",
        help="append the tokenizer's end token, or this token or id",
    )
    add("--vocab-size", type=int, metavar="N", help="most ids for words (default: 50000)")
    add("--keep-text", action="store_true", help="store the text beside its tokens")
    add("--classes", **names, metavar="FIELD", help="store these names as int64 labels")
    add("--class-spellings", metavar="HOW", help="keep or join classes such as Spam and spam")
    add("--like", metavar="DIR", help="reuse the vocabulary, classes and types of this corpus")
    add("--max-length", type=int, metavar="N", help="cut rows of tokens and other lists to N")
    pairs = {"type": _pair, "action": "append"}
    add("--type", **pairs, dest="types", metavar="FIELD=TYPE", help="text, int32, float32, ...")
    add("--fill", **pairs, metavar="FIELD=VALUE", help="what stands for a missing value")
    add(
        "--transform",
        metavar="MODULE:FUNCTION",
        help="first make each record into another, or into None to drop it",
    )
    add(
        "--no-transform",
        dest="transform",
        action="store_false",
        help="with --like: this input does not need the transform of that corpus",
    )
    flags.add_field_choice(group)


def _add_layout(group: Any) -> None:
    add = group.add_argument
    add("--split", type=_shares, metavar="NAME=SHARE,...", help="as in train=0.9,val=0.1")
    add("--stratify", metavar="FIELD", help="give each split its share of each value of this field")
    add("--group", metavar="FIELD", help="keep the rows with one value of this field in one split")
    add("--shuffle", action="store_true", help="shuffle the whole corpus, on disk")
    add("--seed", type=int, metavar="N", help="for --split and --shuffle (default: 0)")
    add("--shard-size", metavar="SIZE", help="rows (50000) or bytes (default: 32MB) in a shard")
    add("--format", metavar="FORMAT", help="npz (default) or parquet")


def _add_reading(group: Any) -> None:
    add = group.add_argument
    add(
        "--input-format",
        metavar="FORMAT",
        help="text, csv, tsv, json, jsonl, or files (images, sound)",
    )
    add(
        "--encoding",
        metavar="NAME",
        help="such as cp1252 (default: UTF-8); a byte-order mark overrides it",
    )
    add("--delimiter", metavar="CHAR", help="between values: ',', ';', tab, ...")
    either = {"action": argparse.BooleanOptionalAction}
    add("--quotes", **either, help="quotes enclose values, or are text")
    add("--skip-lines", type=int, metavar="N", help="lines above the header, or above the rows")
    add(
        "--names",
        type=flags.comma_list,
        metavar="A,B",
        help="the columns of a table with no header",
    )
    add("--decimal", metavar="CHAR", help="the decimal mark, '.' or ','")
    add("--totals", metavar="HOW", help="keep or drop a last row that looks like totals")
    add("--keep-blank", **either, help="blank lines and empty rows are rows, or are left out")


def _pair(text: str) -> tuple[str, str]:
    """The two sides of NAME=VALUE. A name has a backslash before each `=` of its own."""
    parts = re.split(r"(?<!\\)=", text, maxsplit=1)
    if len(parts) < 2 or not parts[0]:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return parts[0].replace(r"\=", "=").strip(), parts[1]


def _token(text: str) -> str | int:
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text


def _shares(text: str) -> dict[str, float]:
    try:
        pairs = [(name, float(share)) for name, share in map(_pair, text.split(","))]
    except (ValueError, argparse.ArgumentTypeError):
        pairs = []
    if not pairs or len(dict(pairs)) < len(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not like train=0.9,val=0.1")
    return dict(pairs)


def _inputs(entries: list[str]) -> list[str] | dict[str, list[str]]:
    """The inputs as paths, or by name for NAME=FILE. An existing file is always a path."""
    named: dict[str, list[str]] = {}
    for entry in entries:
        match = None if os.path.exists(entry) else re.fullmatch(r"([\w.-]+)=(.+)", entry)
        name, path = match.groups() if match else ("", entry)
        named.setdefault(name, []).append(path)
    if "" in named and len(named) > 1:
        raise ConfigError(f"{named[''][0]} has no name; write every input as NAME=FILE, or none")
    return named.get("") or named


def run(args: argparse.Namespace) -> None:
    from shardloader import prepare

    options = {name: value for name, value in vars(args).items() if name != "command"}
    options |= {name: dict(options[name]) for name in ("types", "fill") if name in options}
    quiet = options.pop("quiet", False)
    prepared = prepare(_inputs(options.pop("inputs")), **options, progress=not quiet)
    if not quiet:
        _print_summary(prepared)


def _print_summary(done: Prepared) -> None:
    print(f"{printable(str(done.folder))}: {totals(done.rows, done.shards, done.nbytes)}")
    rows = []
    for name, kind in done.fields.items():
        notes = [kind]
        if name in done.classes:
            count = len(done.classes[name])
            notes.append("1 class" if count == 1 else f"{count:,} classes")
        if name in done.truncated:
            notes.append(f"{done.truncated[name]:,} cut short")
        rows.append((name, ", ".join(notes)))
    rows += [(f"{name}/", f"{count:,} rows") for name, count in done.splits.items()]
    print_pairs(rows)
    if done.dropped:
        print(f"dropped as empty or by a transform: {counted(done.dropped, 'record')}")
    if done.vocab_size:
        print(f"vocabulary: {done.vocab_size:,} tokens")
