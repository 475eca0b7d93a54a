"""What the inner classes in the pickles of releases 0.1.0 and 0.2.0 are opened as.

Those pickles hold objects of classes that have changed or gone. A stand-in takes the attributes of
one as they were stored, and `loaders.py` makes today's record of them. Those of the service are
today's records at once.
"""

from typing import Any


class Attributes:
    """Takes the attributes of an object whose class does not matter."""


def attributes_of(name: str) -> type:
    """The same, for an object whose class does matter. The result has this name."""
    return type(name, (Attributes,), {})


class Fields:
    """A named tuple, which becomes a plain one."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


class Entries(dict[str, Any]):
    """A dataclass, which becomes a dict."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


class Job(Entries):
    """A job of the service in 0.1.0, which had another name for its state."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state, state=state["standing"])
        del self["standing"]


class PackedHistograms:
    """`damaged` is a `partial` whose argument is the path of the manifest."""

    def __init__(self, packed: Any, blocks: Any, damaged: Any) -> None:
        self._packed, self._damaged = packed, damaged


class Fetcher:
    """The transform of a loader of `Items` in 0.2.0, which held its datasets."""

    def __init__(self, datasets: Any, transform: Any, lengths: Any, probed: Any) -> None:
        self.datasets, self.transform, self.items = datasets, transform, (lengths, probed)


class Marker:
    """A function of ours that is no longer named: the default `dataset_fn`, a measured `by`."""


def same(value: Any) -> Any:
    return value
