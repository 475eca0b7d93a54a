"""Converts a loader of `Items` from release 0.2.0, which held its datasets as its transform."""

from typing import Any

from shardloader import pickles


def fetcher_record(datasets: Any, transform: Any, lengths: Any, probed: Any) -> dict[str, Any]:
    """The arguments that take the place of that transform."""
    held = pickles.find("Datasets")(datasets, lengths, probed)
    return {"datasets": held, "transform": transform}


def upgraded_items(arguments: dict[str, Any], corpus: Any) -> dict[str, Any]:
    """A loader's arguments as they are pickled today. Other loaders' stay as they are."""
    released = corpus.options.fields == ("_item",) and isinstance(arguments["transform"], dict)
    return {**arguments, **arguments["transform"]} if released else arguments
