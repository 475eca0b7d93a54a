"""What `prepare` returns."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Prepared:
    """A finished corpus. It stands for its folder wherever a path is taken, as in `load`."""

    folder: Path
    rows: int
    shards: int
    nbytes: int
    fields: dict[str, str]
    """Each stored field's type, such as `int32[*]`."""
    splits: dict[str, int]
    """The rows of each split, which is the folder of that name inside `folder`."""
    vocab_size: int | None
    """Token ids are below this."""
    classes: dict[str, list[str]] = field(repr=False)
    """For each field of classes, the name of each label."""
    truncated: dict[str, int]
    """For each field, how many rows were cut to `max_length`."""
    dropped: int = 0
    """How many records the transform dropped, and how many empty rows of a table were left out."""
    unanswered: int = 0
    """How many prompts or chats were left out, since no token of an answer would count, or
    since a prompt with no completion is longer than `max_length`."""

    def __fspath__(self) -> str:
        return str(self.folder)
