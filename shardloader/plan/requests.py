"""What a schedule asks a reader of shards for: a window, or batches joined from several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardloader.columns.column import Ints
from shardloader.plan.recipes.base import Recipe, Shuffle
from shardloader.plan.windows import Layout


class Shares(NamedTuple):
    """How a loader's sources share its batches. A lone source has it all."""

    names: tuple[str, ...]  # their numbers, unless they are `named`
    named: bool
    #: Each source's (from step, weight) pairs.
    schedules: tuple[tuple[tuple[int, float], ...], ...]
    unit: str
    #: The stored field whose items count as tokens, if the recipe goes by no length.
    tokens: str | None
    lengths_vary: bool
    #: Whether the shares are of tokens. Rows of one length have the same in either unit.
    in_tokens: bool


class Members(NamedTuple):
    """The rows of a window's fragments that belong to it, and the items that each has to skip."""

    rows: Ints
    skips: Ints


class Cutting(NamedTuple):
    """How a window's rows are cut into batches, and what is found out about those."""

    recipe: Recipe
    shuffle: Shuffle
    seed: int  # of the random draws that are made for its batches
    #: For a window of a lane, which may leave out rows or parts of them.
    in_lane: bool = False
    members: Members | None = None
    #: Whether to find the cost of each batch, and for how many sources to count its rows.
    costs: bool = False
    sources: int = 0
    tokens: str | None = None  # as in `Shares`, if those need it
    #: Whether its batches are only used through a `JoinRequest`.
    joined: bool = False


@dataclass(frozen=True, eq=False)
class WindowRequest:
    #: Its rows: one layout of all sources' pieces under None, or one of each source's own.
    layouts: dict[int | None, Layout]
    cutting: Cutting
    epoch: int | None = None  # a lane has none
    #: The skipped rows of the epoch that no window's plan would tell of, to count with this one.
    problems: tuple[Any, ...] = ()

    @property
    def key(self) -> object:
        """Identifies this window among those of all epochs."""
        return self.cutting.seed, self.cutting.shuffle.boundaries

    def begun(self, first: int) -> list["WindowRequest"]:
        """The windows that have given batches before its batch `first`."""
        return [self] if first else []

    def divided(self, boundaries: tuple[int, ...]) -> "WindowRequest":
        shuffle = replace(self.cutting.shuffle, boundaries=boundaries)
        return replace(self, cutting=self.cutting._replace(shuffle=shuffle))


@dataclass(frozen=True, eq=False)
class JoinRequest:
    """One window made of batches of several. Batch b is from `windows[which[b]]`, where it has
    the number `arrange(opened)[b]`, and its random draws follow from `seed` and `places[b]`."""

    windows: list[WindowRequest]
    counts: list[int]  # the batches that each is expected to have
    which: Ints
    arrange: Callable[[Sequence[Any]], Ints]
    seed: int
    places: Ints
    #: The windows whose skipped rows are counted with this one.
    reported: list[int] = field(default_factory=list)
    #: How many of the windows stay open after it.
    held: int = 1
    by_source: bool = False  # whether `stats()` counts its rows by source

    def begun(self, first: int) -> list[WindowRequest]:
        """As for a `WindowRequest`."""
        return [own for n, own in enumerate(self.windows) if first or n not in self.reported]
