"""What `on_error="skip"` may leave out, and how that is reported."""

from typing import NamedTuple

from shardloader.errors import DataError, RefusedError, ran_out


class Problem(NamedTuple):
    """Something that `on_error="skip"` left out. `shard` is set if a whole shard is at fault."""

    message: str
    rows: int = 0
    shard: str | None = None


def skippable(error: Exception, skip: bool) -> bool:
    return skip and not isinstance(error, RefusedError) and not ran_out(error)


def summary_of(error: Exception) -> str:
    """An exception in one line, with the notes that say where it arose."""
    notes = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]
    kind = "" if isinstance(error, DataError) else f"{type(error).__name__}: "
    return " ".join([f"{kind}{error}", *(f"({note})" for note in notes)])
