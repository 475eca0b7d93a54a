"""`shardloader index`."""

import argparse
from typing import Any

from shardloader.cli import flags
from shardloader.cli.output import printable, totals
from shardloader.wording import counted


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "index",
        help="describe a folder's files once, so that loaders start without scanning them",
        description="Write manifest.json for the shards or token files in a folder, as they are\n"
        "now, or save the listing of a folder of images or other files. A loader then\n"
        "plans without opening them, and `shardloader verify` can check them.",
        epilog="examples:\n  shardloader index parquet_files\n"
        "  shardloader index tokens --eos 50256 --dtype uint16\n  shardloader index photos --files",
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a local folder")
    flags.add_allow_pickle(parser)
    flags.add_source_kinds(parser)


def run(args: argparse.Namespace) -> None:
    from shardloader.formats.storage.doubts import AmbiguousError
    from shardloader.prep.source_kinds import with_splits

    for folder in with_splits(args.folders):
        try:
            _index(folder, args)
        except AmbiguousError as error:
            raise AmbiguousError(f"{error}. Of these, `index` takes only whole folders") from None


def _index(given: str, args: argparse.Namespace) -> None:
    from shardloader.formats.storage.file_systems import LocalFileSystem
    from shardloader.formats.storage.patterns import unbraced
    from shardloader.prep.listed_files import index_files
    from shardloader.prep.manifests import index, local_folder
    from shardloader.prep.source_kinds import recognize, with_split_folders

    folder, as_is = unbraced(LocalFileSystem(), given)
    found = recognize([str(local_folder(folder))], flags.token_format(args), args.files, as_is)
    if found.kind == "files":
        for own in [folder] if as_is else with_split_folders([folder]):
            print(f"{printable(own)}: indexed {counted(index_files(own), 'file')}")
        return
    infos = index(folder, args.allow_pickle, found, as_is).values()
    rows, nbytes = sum(info.rows for info in infos), sum(info.file_bytes for info in infos)
    print(f"{printable(folder)}: indexed {totals(rows, len(infos), nbytes)}")
