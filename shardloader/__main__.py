"""`python -m shardloader`."""

from shardloader.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
