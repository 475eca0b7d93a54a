"""`shardloader inspect`."""

import argparse
import json
from bisect import bisect_right
from typing import Any

from shardloader.cli import flags
from shardloader.cli.output import byte_size, print_pairs, printable, totals
from shardloader.errors import redacted
from shardloader.wording import counted

_BINS, _BAR = 12, 40
_COUNTS_SHOWN = 10


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "inspect",
        help="show the fields, nulls and lengths of data, and how to load it",
        description="Show the fields, rows, nulls and lengths of shards, token files or a\n"
        "folder of files, the share of padding that each batch recipe would give on\n"
        "shuffled rows, and a call of sl.load that reads them.",
        epilog="example:\n  shardloader inspect shards --batch-size 32",
    )
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a folder, file, glob or URL")
    add("--json", action="store_true", help="print JSON, with the full histograms")
    add(
        "--batch-size", type=int, default=64, metavar="N", help="for Rows and Buckets (default: 64)"
    )
    add("--tokens", type=int, metavar="N", help="for Budget (default: 4096, or more to fit)")
    add("--length", type=int, metavar="N", help="for Packed (default: 512, or more to fit)")
    add("--all", action="store_true", help="count nulls in all shards, not in about 1 GiB of them")
    flags.add_field_choice(parser)
    flags.add_source_kinds(parser)


def run(args: argparse.Namespace) -> None:
    from shardloader.prep.inspection import inspect

    keywords = ("fields", "batch_size", "tokens", "length", "allow_pickle", "files")
    given = {name: getattr(args, name) for name in keywords}
    report = inspect(args.sources, form=flags.token_format(args), every_shard=args.all, **given)
    report["load"] = redacted(report["load"])
    if by_file := report.get("load_by_file"):
        by_file = report["load_by_file"] = redacted(by_file)
    if args.json:
        print(json.dumps(report))
        return
    print(_headline(report))
    print_pairs((name, _type_and_nulls(field)) for name, field in report["fields"].items())
    if left := report.get("shards_not_searched_for_nulls"):
        print(f"  Nulls were not counted in {counted(left, 'shard')}; --all reads every one.")
    for title in ("suffixes", "classes"):
        if counts := list(report.get(title, {}).items()):
            print(f"\n{title}: {len(counts):,}")
            print_pairs((name or "(none)", f"{n:,}") for name, n in counts[:_COUNTS_SHOWN])
            if len(counts) > _COUNTS_SHOWN:
                print("  ...")
    for name, field in report["fields"].items():
        if lengths := field.get("lengths"):
            figures = ", ".join(f"{k} {lengths[k]:,}" for k in ("min", "median", "p99", "max"))
            print(f"\nlengths of {printable(name)}: {figures}; {lengths['total']:,} in all")
            print_pairs(_histogram(lengths))
            print(f"\npadding of {printable(name)}")
            print_pairs((recipe, f"{share:6.1%}") for recipe, share in field["padding"].items())
    if report["decoding"]:
        print(f"\nThe call below gives files as bytes. To decode them, add {report['decoding']}")
    print("\nimport shardloader as sl")
    if by_file:
        print(f"# If each file is one row, such as a recording or an image:\nloader = {by_file}")
        print("# Or, if each file holds many rows along its first axis:")
    print(f"loader = {report['load']}")


def _headline(report: dict[str, Any]) -> str:
    if report["kind"] != "files":
        text = totals(report["rows"], report["shards"], report["bytes"])
        return text + ("" if report["manifest"] else " (no manifest)")
    size = byte_size(report["bytes"])
    size = size if report["manifest"] else f"about {size} (no saved listing)"
    return f"{counted(report['rows'], 'file')}, {size}"


def _type_and_nulls(field: dict[str, Any]) -> str:
    nulls = f", null in {counted(field['nulls'], 'row')}" if field["nulls"] else ""
    return printable(field["type"]) + nulls


def _histogram(lengths: dict[str, Any]) -> list[tuple[str, str]]:
    """The lines of a histogram: even bins up to the 99th percentile, and one for the rest."""
    low, high = lengths["min"], lengths["max"]
    step = (lengths["p99"] - low) // _BINS + 1
    starts = list(range(low, min(lengths["p99"] + step, high) + 1, step))
    counts = [0] * len(starts)
    for value, count in zip(lengths["values"], lengths["counts"], strict=True):
        counts[bisect_right(starts, value) - 1] += count
    lasts = [start - 1 for start in starts[1:]] + [high]
    width = len(f"{max(counts):,}")
    return [
        (
            f"{start}-{last}" if last > start else str(start),
            f"{count:>{width},} {'#' * -(-_BAR * count // max(counts))}".rstrip(),
        )
        for start, last, count in zip(starts, lasts, counts, strict=True)
    ]
