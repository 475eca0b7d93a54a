"""Several sources, drawn from in shares."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from shardloader.errors import ConfigError
from shardloader.samplers.arguments import whole_number
from shardloader.sources.kinds import Source


@dataclass(frozen=True)
class Mix:
    """Rows from several sources, in the shares of their weights. An epoch has `rows` of them: by
    default as many as the weighted sources hold together. Each source is cycled as needed, and
    goes on in the next epoch from where it stopped."""

    sources: Sequence[tuple[Source, float]]
    rows: int | None = None

    def __post_init__(self) -> None:
        pairs = tuple(self.sources) if isinstance(self.sources, Sequence) else ()
        if not pairs or not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
            raise ConfigError(f"Mix takes a list of (source, weight), not {self.sources!r:.80}")
        for source, weight in pairs:
            if isinstance(source, Mix):
                raise ConfigError("a Mix cannot hold another; list all sources in one")
            if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
                raise ConfigError(f"the weight of {source} must be 0 or more, not {weight!r}")
        if not any(weight for _, weight in pairs):
            raise ConfigError("every weight of this Mix is 0; at least one must be above it")
        object.__setattr__(self, "sources", tuple((s, float(weight)) for s, weight in pairs))
        if self.rows is not None:
            object.__setattr__(self, "rows", whole_number(self.rows, "rows"))
