"""Checks that a wheel and an sdist hold the package's files and nothing else.

Usage: check_contents.py CHECKOUT DIST, where DIST is the folder of the two.
"""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

BUILT = {"shardloader/columns/_kernel.abi3.so", "shardloader/memory/_guard.abi3.so"}
BESIDE_THE_PACKAGE = {
    *("CHANGELOG.md", "LICENSE", "README.md"),
    *("MANIFEST.in", "PKG-INFO", "pyproject.toml", "setup.cfg", "setup.py"),
}


def compare(archive, names, expected):
    found = {name for name in names if not name.split("/")[0].endswith("-info")}
    if found != expected:
        lacking, surplus = sorted(expected - found), sorted(found - expected)
        sys.exit(f"{archive.name} lacks {lacking}, and should not have {surplus}")
    print(f"{archive.name} has the {len(found)} files that it should")


def main(checkout, dist):
    listing = subprocess.check_output(["git", "ls-files", "shardloader"], cwd=checkout, text=True)
    sources = set(listing.splitlines())
    (wheel,), (sdist,) = Path(dist).glob("*.whl"), Path(dist).glob("*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        installed = {name for name in sources if not name.endswith((".c", ".h"))}
        compare(wheel, archive.namelist(), installed | BUILT)
    with tarfile.open(sdist) as archive:
        names = [member.name.partition("/")[2] for member in archive if member.isfile()]
        compare(sdist, names, sources | BESIDE_THE_PACKAGE)


if __name__ == "__main__":
    main(*sys.argv[1:])
