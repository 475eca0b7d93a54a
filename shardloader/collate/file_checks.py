"""Notices that a file has changed while its rows were read, and reads them again if that helps."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from shardloader.errors import DataError
from shardloader.memory import FileWatch, guard, stamps

T = TypeVar("T")


def with_unchanged_files(
    make: Callable[[Mapping[str, DataError], bool], tuple[T, list[int] | None]],
    watch: FileWatch,
    changed: dict[str, DataError],
    *,
    skip: bool,
    check_first: bool,
) -> T:
    """The result of a call of `make` during which no file changed.

    Only a check after the rows are read shows that they were whole. `check_first` adds one before,
    for when the guard does not watch the files, or a user's function would see damaged rows.

    A change is raised, or with `skip` recorded in `changed` by path. `make` gets those errors, and
    whether the files are due for a check. It may return their versions, if it has read them."""
    guard.arm()
    look = watch.due()

    def record(errors: dict[str, DataError]) -> None:
        if errors and not skip:
            raise next(iter(errors.values()))
        changed.update(errors)

    if check_first:
        record(watch.changed(look))
    while True:
        known, replaced = dict(changed), stamps.replaced
        result, versions = make(known, look)
        record(watch.changed(look, versions))
        if len(changed) == len(known) and replaced == stamps.replaced:
            return result
