"""`shardloader index`."""

import argparse
from typing import Any

from shardloader.cli.printing import add_allow_pickle, errors_in_flags, printable, totals


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "index",
        help="write a manifest for existing .npy, .npz, Parquet or Arrow files",
        description="Write manifest.json for the shards in a folder, as they are now. A loader\n"
        "then plans without opening them, and `shardloader verify` can check them.",
        epilog="example:\n  shardloader index parquet_files",
    )
    parser.set_defaults(run=run)
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a local folder of shards")
    add_allow_pickle(parser)


@errors_in_flags()
def run(args: argparse.Namespace) -> None:
    from shardloader.prep.checking import index, with_splits

    for folder in with_splits(args.folders):
        infos = index(folder, args.allow_pickle).values()
        rows, nbytes = sum(info.rows for info in infos), sum(info.file_bytes for info in infos)
        print(f"{printable(folder)}: indexed {totals(rows, len(infos), nbytes)}")
