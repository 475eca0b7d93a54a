#!/usr/bin/env python3
"""`shardloader prep`, from a checkout that need not be installed.

python scripts/prepare_shards.py book.txt --out shards --tokenize text:ids
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    try:
        from shardloader.cli import main

        sys.exit(main(["prep", *sys.argv[1:]]))
    except ModuleNotFoundError as error:
        sys.exit(f"{error.name} is not installed; run `pip install -e .` in the checkout")
