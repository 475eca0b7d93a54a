"""`shardloader verify`."""

import argparse
from typing import Any

from shardloader.cli.output import printable
from shardloader.wording import counted


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "verify",
        help="check shards against the checksums in their manifest",
        description="Check shards against the checksums in their manifest, or a folder of files\n"
        "against its listing. If any is damaged, missing or not listed, name it and exit\n"
        "with status 1.",
        epilog="example:\n  shardloader verify shards",
    )
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a folder, file, glob or URL")


def run(args: argparse.Namespace) -> int:
    from shardloader.prep.manifests import verify

    result = verify(args.sources)
    for problem in result.problems:
        print(printable(problem))
    bad = f"{len(result.problems):,} bad" if result.problems else "all good"
    print(f"{counted(result.shards, result.unit)} checked: {bad}")
    return 1 if result.problems else 0
