"""The shards of a source, what is known of them so far, and their agreement on fields."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from shardloader.columns import FieldType
from shardloader.errors import ConfigError, DataError
from shardloader.formats import ReadOptions, ShardInfo
from shardloader.formats.info import some_of
from shardloader.sources.kinds import Mix
from shardloader.sources.problems import Problem, skippable
from shardloader.sources.shard import Shard, list_source
from shardloader.wording import counted

# So few headers are read at once, for errors to come early. More are left to the dataset workers.
_DESCRIBED_AT_ONCE = 64
_NO_ROWS = ShardInfo(0, 0, 0, {}, (), True)


class Corpus:
    def __init__(
        self, source: object, options: ReadOptions, skip: bool, casts: Mapping[str, Any]
    ) -> None:
        self.options, self.skip, self._casts = options, skip, casts
        self.mix = source if isinstance(source, Mix) else None
        self.shards: list[Shard] = []
        self.sources: list[range] = []
        for part in [part for part, _ in self.mix.sources] if self.mix else [source]:
            first = len(self.shards)
            self.shards += list_source(part)
            self.sources.append(range(first, len(self.shards)))
        self.problems: list[Problem] = []
        self.fingerprint: dict[str, int | str] | None = None
        self.schema: dict[str, FieldType] = {}
        self._model: Shard | None = None
        self._agreed: object = None
        self._describe_some()

    @property
    def unknown(self) -> list[int]:
        return [number for number, shard in enumerate(self.shards) if shard.info is None]

    @property
    def rows(self) -> list[int]:
        return [shard.info.rows if shard.info else 0 for shard in self.shards]

    def learn(self, number: int, outcome: Shard | DataError) -> None:
        """Take in a shard's description. One that cannot be read counts as empty, if skipped."""
        if isinstance(outcome, DataError):
            if not skippable(outcome, self.skip):
                raise outcome
            self.problems.append(Problem(str(outcome), shard=self.shards[number].path))
            outcome = replace(self.shards[number], info=_NO_ROWS)
        elif outcome.info and outcome.info.rows and outcome.info.schema is not self._agreed:
            self._compare(outcome, outcome.info.schema)
            self._agreed = outcome.info.schema  # a manifest's shards share one
        self.shards[number] = outcome

    def _describe_some(self) -> None:
        cheap = len(self.unknown) <= _DESCRIBED_AT_ONCE and not self.options.allow_pickle
        for source in self.sources:
            has_rows = False
            for number in source:
                shard = self.shards[number]
                if shard.info or not has_rows or (cheap and not shard.remote):
                    (outcome,) = describe_shards(None, [shard], self.options, False)
                    self.learn(number, outcome)
                    has_rows |= bool((info := self.shards[number].info) and info.rows)
            weight = self.mix.sources[self.sources.index(source)][1] if self.mix else 1
            if weight and not has_rows:
                cause = f"; {self.problems[-1].message}" if self.problems else ""
                raise DataError(
                    f"{self.shards[source[0]].path}: nothing is left to load, as there is no row "
                    f"in the source's {counted(len(source), 'shard')}{cause}"
                )

    def _compare(self, shard: Shard, stored: dict[str, FieldType]) -> None:
        if self._model is None:
            try:
                self.schema = {name: stored[name] for name in self.options.choose(stored)}
            except ConfigError as error:
                raise ConfigError(f"{shard.path}: {error}") from None
            self._model = shard
        model = self._model
        extra = [] if self.options.fields else [name for name in stored if name not in self.schema]
        for has, lacks, names in [
            (model, shard, [name for name in self.schema if name not in stored]),
            (shard, model, extra),
        ]:
            if names:
                raise DataError(
                    f"{lacks.path}: it lacks {some_of(names)}, which {has.path} has; "
                    "choose the fields that all shards have with fields=[...]"
                )
        for name, expected in self.schema.items():
            if name in self._casts and stored[name].differs_in_dtype(expected):
                self.schema[name] = replace(expected, dtype=self._casts[name])
            elif stored[name] != expected:
                raise DataError(
                    f"{shard.path}: field {name!r} is {stored[name]}, but {expected} in "
                    f"{model.path}; cast it with sl.Field(dtype=...), or leave it out of `fields`"
                )


def describe_shards(
    context: object, shards: Iterable[Shard], options: ReadOptions, lengths: bool
) -> list[Shard | DataError]:
    outcomes: list[Shard | DataError] = []
    for shard in shards:
        try:
            try:
                outcomes.append(shard if shard.info else shard.described(options, lengths))
            except ConfigError:  # a field is missing: the corpus says which, and who has it
                outcomes.append(_with_all_fields(shard, options))
        except DataError as error:
            outcomes.append(error)
    return outcomes


def _with_all_fields(shard: Shard, options: ReadOptions) -> Shard:
    try:
        return shard.described(replace(options, fields=None))
    except DataError:
        return shard.described(options)
