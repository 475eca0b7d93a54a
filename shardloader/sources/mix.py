"""Several sources, drawn from in shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardloader.arguments import MOST_ROWS, is_finite, whole_number
from shardloader.errors import ConfigError, redacted_repr
from shardloader.plan.steps.stages import weights_at
from shardloader.sources.kinds import SourceLike

Weight = float | Mapping[int, float]
Schedule = tuple[tuple[int, float], ...]


@dataclass(frozen=True, init=False)
class Mix:
    """Rows from several sources, in the shares of their weights.

    Each source is cycled as needed, and goes on in the next epoch from where it stopped.

    Args:
        sources: A list of (source, weight), or a dict of them by name. With names, `index=True`
            adds `_source`, and `stats().sources` counts each. With `sl.Steps(..., total=...)` a
            weight may be a schedule, `{from_step: weight}`; before its first step it is 0.
        rows: The rows of an epoch: by default as many as the weighted sources hold together.
        unit: Whether the weights share out `"rows"` or `"tokens"`.

    Raises:
        ConfigError: A weight is negative, or at some step all are 0.

    Example:
        >>> mix = sl.Mix({"web": ("web", 3), "code": ("code", {0: 1, 80_000: 4})}, unit="tokens")
    """

    #: Each source with its weight, or with the greatest of its schedule.
    sources: tuple[tuple[SourceLike, float], ...]
    rows: int | None = None
    unit: str = "rows"
    names: tuple[str, ...] = ()
    #: Each source's (from step, weight) pairs, if any weight changes.
    schedules: tuple[Schedule, ...] = ()

    __repr__ = redacted_repr

    def __init__(
        self,
        sources: Sequence[tuple[SourceLike, Weight]] | Mapping[str, tuple[SourceLike, Weight]],
        rows: int | None = None,
        *,
        unit: Literal["rows", "tokens"] = "rows",
    ) -> None:
        names = tuple(sources) if isinstance(sources, Mapping) else ()
        given: Any = list(sources.values()) if isinstance(sources, Mapping) else sources
        pairs = tuple(given) if isinstance(given, Sequence) else ()
        if not pairs or not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
            raise ConfigError(
                f"Mix takes a list of (source, weight), or a dict of them, not {sources!r:.80}"
            )
        if not all(isinstance(name, str) and name for name in names):
            raise ConfigError(f"the names of a Mix must be text, not {names!r:.80}")
        if any(isinstance(source, Mix) for source, _ in pairs):
            raise ConfigError("a Mix cannot hold another; list all sources in one")
        if unit not in ("rows", "tokens"):
            raise ConfigError(f"unit must be 'rows' or 'tokens', not {unit!r}")
        labels = names or [f"{source!s:.80}" for source, _ in pairs]
        schedules = tuple(map(_checked_schedule, labels, (weight for _, weight in pairs)))
        _check_never_empty(schedules)
        greatest = (max(weight for _, weight in schedule) for schedule in schedules)
        vars(self).update(
            sources=tuple(zip((source for source, _ in pairs), greatest, strict=True)),
            rows=None if rows is None else whole_number(rows, "rows", most=MOST_ROWS),
            unit=unit,
            names=names,
            schedules=schedules if any(len(schedule) > 1 for schedule in schedules) else (),
        )


def _checked_schedule(label: str, weight: Any) -> Schedule:
    """A weight as (step, weight) pairs: one for step 0, and one for each change."""
    weights = {0: 0.0}
    for step, value in (weight if isinstance(weight, Mapping) and weight else {0: weight}).items():
        if not is_finite(value) or value < 0:
            raise ConfigError(f"the weight of {label} must be 0 or more, not {value!r}")
        weights[whole_number(step, f"a step in the schedule of {label}", 0)] = float(value)
    pairs = sorted(weights.items())
    return tuple(pair for n, pair in enumerate(pairs) if not n or pair[1] != pairs[n - 1][1])


def _check_never_empty(schedules: Sequence[Schedule]) -> None:
    for step in sorted({step for own in schedules for step, _ in own}):
        if not any(weights_at(schedules, step)):
            when = f" from step {step:,}" if any(len(own) > 1 for own in schedules) else ""
            raise ConfigError(f"every weight of this Mix is 0{when}; at least one must be above it")
