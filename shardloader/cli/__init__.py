"""The `shardloader` command: argument parsing and printing only."""

from shardloader.cli.main import main

__all__ = ["main"]
