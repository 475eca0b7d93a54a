"""`shardloader inspect`."""

import argparse
import json
from bisect import bisect_right
from typing import Any

from shardloader.cli.printing import (
    add_field_choice,
    errors_in_flags,
    print_pairs,
    printable,
    totals,
)

_BINS, _BAR = 12, 40


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "inspect",
        help="show the fields, rows and lengths of shards, and each recipe's padding",
        description="Show the fields, rows and lengths of shards, and the share of padding that\n"
        "each batch recipe would give on shuffled rows.",
        epilog="example:\n  shardloader inspect shards --batch-size 32",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a folder, file, glob or URL")
    add("--json", action="store_true", help="print JSON, with the full histograms")
    add(
        "--batch-size", type=int, default=64, metavar="N", help="for Rows and Buckets (default: 64)"
    )
    add("--tokens", type=int, metavar="N", help="for Budget (default: 4096, or more to fit)")
    add("--length", type=int, metavar="N", help="for Packed (default: 512, or more to fit)")
    add_field_choice(parser)


@errors_in_flags()
def run(args: argparse.Namespace) -> None:
    from shardloader.prep.inspection import inspect

    report = inspect(
        args.sources,
        fields=args.fields,
        batch_size=args.batch_size,
        tokens=args.tokens,
        length=args.length,
        allow_pickle=args.allow_pickle,
    )
    if args.json:
        print(json.dumps(report))
        return
    manifest = "" if report["manifest"] else " (no manifest)"
    print(totals(report["rows"], report["shards"], report["bytes"]) + manifest)
    print_pairs((name, printable(field["type"])) for name, field in report["fields"].items())
    for name, field in report["fields"].items():
        if lengths := field.get("lengths"):
            figures = ", ".join(f"{k} {lengths[k]:,}" for k in ("min", "median", "p99", "max"))
            print(f"\nlengths of {printable(name)}: {figures}; {lengths['total']:,} in all")
            print_pairs(_histogram(lengths))
            print(f"\npadding of {printable(name)}")
            print_pairs((recipe, f"{share:6.1%}") for recipe, share in field["padding"].items())


def _histogram(lengths: dict[str, Any]) -> list[tuple[str, str]]:
    """Even bins up to the 99th percentile and one for the tail, which would flatten the rest."""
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
