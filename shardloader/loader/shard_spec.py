"""`ShardSpec`: the settings of `load`, and what the loader has learned of its shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from shardloader.arguments import copy_with
from shardloader.collate.labels import batch_label, source_label
from shardloader.collate.parts import Context
from shardloader.errors import CheckpointError, ConfigError
from shardloader.formats.info import collector_paused, some_of
from shardloader.loader.cache import FileVersions
from shardloader.loader.spec import LoaderSpec, Options
from shardloader.plan.position import (
    Fingerprint,
    Position,
    Rules,
    SourceIdentity,
)
from shardloader.plan.ranks import RankInfo
from shardloader.plan.recipes.base import LOSS_MASK, Recipe
from shardloader.plan.requests import Shares
from shardloader.plan.schedule import EpochSchedule
from shardloader.plan.windows import (
    GROUPED,
    SCATTERED,
    SHARDS_TOGETHER,
    SHARE_DIGITS,
    exact_shares,
    quotas,
)
from shardloader.sources.corpus import Corpus
from shardloader.sources.cut_corpus import CutCorpus, default_order, epoch_shares
from shardloader.sources.identity import data_fingerprint, source_identity
from shardloader.sources.in_memory import MemoryShard
from shardloader.sources.lengths import LengthScan

# A state tells of this many windows with guessed lengths, and of four more for each lane.
_GUESSES_KEPT = 64


@dataclass(eq=False)
class ShardSpec(LoaderSpec):
    options: Options
    context: Context
    corpus: Corpus
    shuffle: bool
    window: int | None
    cache: bool
    #: How each source is shuffled: as a checkpoint or pickle says, or else by default.
    order: tuple[str, ...] | None = None
    #: Whether a mix carries fractions of rows from epoch to epoch. It is known with `order`.
    carries: bool = False
    #: Of all sources together under None, and of each that has been needed on its own.
    scans: dict[int | None, LengthScan] = field(default_factory=dict, repr=False)
    #: The recipe that the run began with, if it was another. The pieces are cut for that one.
    first_recipe: Recipe | None = None
    #: By their seeds, the latest windows whose plans guessed the lengths of these skipped shards.
    guessed: dict[int, list[str]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        batch, divides = self.context.batch_spec, self.options.ranks.tail == "split"
        # Rows that are skipped are not replaced, so with those the batches have no one shape.
        if divides and batch.recipe.last == "drop" and not self.context.skip:
            batch = replace(batch, recipe=batch.recipe._keeping_shape())
            self.context = replace(self.context, batch_spec=batch)
        if self.context.transform and batch.by and not self.context.datasets:
            from shardloader.collate.trial import with_trial_rows

            self.context = with_trial_rows(self.context, self.corpus)
        self.calls_user = self.context.calls_user
        if self.context.apart is None:
            self.context = replace(self.context, apart=self.calls_user)
        self.versions, self.shares = FileVersions(self.corpus), self._shares()
        self._identities: list[SourceIdentity] = []
        self.schedule = EpochSchedule()
        if steps := self.options.steps:
            from shardloader.plan.steps.schedule import StepSchedule

            recipe, seed = self.context.batch_spec.recipe, self.options.seed
            self.schedule = StepSchedule(steps, recipe, self.shares, seed, self.shuffle)

    @property
    def seeds_inline(self) -> bool:
        return self.calls_user and not self.options.workers[1]

    def fingerprint(self) -> Fingerprint:
        corpus, shares = self.corpus, self.shares
        if corpus.fingerprint is None and not corpus.unknown:
            corpus.fingerprint = data_fingerprint(corpus)
        if corpus.fingerprint and self.options.steps and not self._identities:
            self._identities = [source_identity(corpus, *own) for own in enumerate(shares.names)]
        settings: dict[str, Any] = {
            "batches": repr(self.context.batch_spec.recipe),
            "by": list(self.context.by),
            "shuffle": self.saved_order(),
            "seed": self.options.seed,
            "window": self.window,
            "tail": self.options.ranks.tail,
        }
        if corpus.mix:
            settings |= {"weights": [w for _, w in corpus.mix.sources], "rows": corpus.mix.rows}
        if shares.unit == "tokens":
            settings |= {"unit": shares.unit, "tokens": shares.tokens}
        return Fingerprint(corpus.fingerprint or {}, settings, self._identities)

    def known_order(self) -> tuple[str, ...]:
        """How each source is shuffled. Call it only once the headers of all shards are read."""
        if self.order is None:
            context, steps, corpus = self.context, self.options.steps, self.corpus
            epochs, order = not (steps and steps.total), (GROUPED,) * len(corpus.sources)
            if self.shuffle:
                by_length = bool(context.by) or (self.shares.in_tokens and not epochs)
                settings = corpus, context.batch_spec.recipe, self.window
                order = default_order(*settings, by_length=by_length, epochs=epochs)
            if corpus.mix and epochs:
                weights = [weight for _, weight in corpus.mix.sources]
                exact = exact_shares(weights, sum(epoch_shares(corpus)))
                fractions = (round(share, SHARE_DIGITS) % 1 for share in exact)
                self.carries = self.shares.in_tokens or any(fractions)
            self.order = order
        return self.order

    def mix_shares(self, weights: Sequence[float] | None = None) -> Sequence[Fraction | int]:
        """The rows that each source of the mix has in an epoch, on average. Unless it `carries`,
        they are rounded alike in every epoch, as they were up to release 0.2.0."""
        mix: Any = self.corpus.mix
        weights = weights or [weight for _, weight in mix.sources]
        rows = sum(epoch_shares(self.corpus))
        return exact_shares(weights, rows) if self.carries else quotas(weights, rows)

    def rules(self) -> Rules | None:
        context, steps = self.context, self.options.steps
        chunked, keeps = bool(self._open_chunked()), context.batch_spec.keeps_named
        rules = Rules(self.shuffle, chunks=chunked, fields=keeps, apart=bool(context.apart))
        if not (self.shuffle or self.corpus.mix):
            return rules
        if self.corpus.unknown and self.order is None:
            return None
        # A run with a total may gain sources, which must not be taken for grouped ones.
        named = set(self.known_order()) != {GROUPED} or (self.shuffle and steps and steps.total)
        return rules._replace(orders=self.known_order() if named else (), carry=self.carries)

    def following(self, rules: Rules) -> LoaderSpec:
        spec: Any = super().following(rules)
        if rules.fields != (batch := spec.context.batch_spec).keeps_named:
            batch = replace(batch, keeps_named=rules.fields)
            spec = copy_with(spec, context=replace(spec.context, batch_spec=batch))
        if not rules.chunks and (chunked := self._open_chunked()):
            shards = enumerate(self.corpus.shards)
            sliced = [chunked[n].sliced() if n in chunked else shard for n, shard in shards]
            corpus = copy_with(self.corpus, shards=sliced, fingerprint=None)
            spec = replace(spec, corpus=corpus, order=None, scans={})
        sources = len(self.corpus.sources)
        order = rules.orders or (GROUPED,) * sources
        possible = {*SHARDS_TOGETHER} if self.shuffle else {GROUPED}
        if (self.shuffle or self.corpus.mix) and len(order) <= sources and {*order} <= possible:
            if len(order) < sources:  # the mix has gained some
                order += spec.known_order()[len(order) :]
            known = spec.order if self.corpus.unknown else spec.known_order()
            if (order, rules.carry) != (known, spec.carries):
                spec = copy_with(spec, order=order, carries=rules.carry, scans={})
        return spec  # type: ignore[no-any-return]

    def _open_chunked(self) -> dict[int, MemoryShard]:
        firsts = {own.start: self.corpus.shards[own.start] for own in self.corpus.sources if own}
        held = {n: shard for n, shard in firsts.items() if isinstance(shard, MemoryShard)}
        return {n: shard for n, shard in held.items() if shard.info and not shard.info.sliceable}

    def unread(self) -> list[str] | None:
        """The names of skipped shards whose lengths are unknown, and `seed:name` for each shard
        whose lengths a window has guessed."""
        if not (self.context.skip and (self.context.by or self.options.steps)):
            return None
        guessed = (f"{seed}:{name}" for seed, own in list(self.guessed.items()) for name in own)
        return sorted({*self._unmeasured(), *guessed})

    def check_unread(
        self, then: list[str] | None, position: Position, rank: RankInfo, reader: Any
    ) -> None:
        """`then` is what `unread` gave when the state was saved. It is None in a state of several
        ranks, or of an earlier release."""
        if self.schedule.is_over(position):
            return
        changed, noted = set[str](), set(then or ())
        next_up = next(self.schedule.assignments(position, rank, reader), None)
        if then is not None and rank.world_size == 1 and next_up and next_up.request:
            for window in next_up.request.begun(next_up.first):
                reader.open(window).result()
                prefix = f"{window.cutting.seed}:"
                before = {note.removeprefix(prefix) for note in noted if note.startswith(prefix)}
                changed |= before ^ set(self.guessed.get(window.cutting.seed, ()))
        if then is not None or GROUPED not in self.known_order():
            now = self._unmeasured()
            changed |= now - noted
            # Mixes and lanes meet some such shards only as they go, and may not know of all yet.
            if not (self.corpus.mix or self.options.steps) or {*self.known_order()} == {SCATTERED}:
                changed |= (noted - now) & {shard.name for shard in self.corpus.shards}
        if changed:
            raise CheckpointError(
                f"the lengths of the rows in {some_of(sorted(changed))} could be read either now "
                "or when the checkpoint was saved, but not both times, so the next batches would "
                "have other rows; put the files back as they were, or start the epoch afresh with "
                "set_epoch. After `shardloader index`, a bad shard loses only its rows"
            )

    def note_guesses(self, seed: int, names: set[str]) -> None:
        self.guessed.pop(seed, None)
        if names:
            self.guessed[seed], steps = sorted(names), self.options.steps
            for old in list(self.guessed)[: -_GUESSES_KEPT - 4 * (steps.lanes if steps else 0)]:
                self.guessed.pop(old, None)

    def _unmeasured(self) -> set[str]:
        shards = self.corpus.shards
        return {shards[n].name for scan in list(self.scans.values()) for n in list(scan.unmeasured)}

    def at(self, position: Position) -> "ShardSpec":
        if not (self.options.steps and (position.history or self.first_recipe)):
            return self
        from shardloader.plan.steps.earlier_recipes import first_recipe

        if (first := first_recipe(position, self.context.batch_spec.recipe)) == self.first_recipe:
            return self
        return copy_with(self, first_recipe=first, scans={})

    def new_scan(self, by: tuple[str, ...], source: int | None) -> LengthScan:
        """A new scan of one source, or with None of all. It has no lengths until its `take`."""
        recipe, steps = self.context.batch_spec.recipe, self.options.steps
        lanes = steps.lanes if steps and source is not None else 1
        with collector_paused():
            cut = CutCorpus(
                self.corpus,
                self.first_recipe or recipe,
                self.known_order(),
                window=self.window,
                by_length=bool(self.corpus.sized_by or by),
                source=source,
                lanes=lanes,
            )
        if cut.shares:
            cut.shares = self.mix_shares()
        return LengthScan(cut, recipe, by)

    def digests(self) -> dict[str, object]:
        context, corpus = self.context, self.corpus
        datasets = context.datasets.datasets if context.datasets else []
        firsts = [corpus.shards[own.start] for own in corpus.sources if own and not datasets]
        arrays = [a for s in firsts if isinstance(s, MemoryShard) for a in s.memory.arrays()]
        copied = self.options.workers[1] and (self.calls_user or datasets)
        if not (arrays or copied):
            return {}
        from shardloader.execution.changes import checksum_of, digests_of

        functions = context.transform, context.batch_spec.collate_fn, context.batch_transform
        theirs = digests_of(datasets, functions) if copied else {}
        return theirs | {"arrays": list(map(checksum_of, arrays))}

    def left_out(self) -> dict[str, Any]:
        names = "unused_tokens", "short_series"
        return {name: sum(getattr(s, name, 0) for s in self.corpus.shards) for name in names}

    def source_rows(self) -> dict[str, int]:
        names = self.shares.names if self.shares.named else ()
        return {name: self.corpus.pass_rows(number) for number, name in enumerate(names)}

    def trace(self, position: Position, step: int, rank: RankInfo, reader: Any) -> dict[str, Any]:
        """The rows of all ranks at a step."""
        schedule: Any = self.schedule
        found = []
        for request in schedule.of_step(position, step, rank, reader):
            batch, *columns = reader.trace(request)
            found.append((request.places[batch], *columns))
        batch, source, file, row, index = map(np.concatenate, zip(*found, strict=True))
        source = np.array(self.shares.names)[source] if self.shares.named else source
        return {"batch": batch, "source": source, "file": file, "row": row, "_index": index}

    def tiers(self) -> list[tuple[str, str]]:
        steps = f", {self.options.steps}" if self.options.steps else ""
        return [
            ("plan", f"shuffle={self.shuffle}, seed={self.options.seed}{steps}"),
            ("load", source_label(self.corpus)),
            ("sample", repr(self.context.batch_spec.recipe)),
            ("batch", batch_label(self.context)),
        ]

    def _shares(self) -> Shares:
        mix, steps, types = self.corpus.mix, self.options.steps, self.context.column_types
        if mix and mix.schedules and not (steps and steps.total):
            raise ConfigError(
                "a schedule of weights needs one stream of numbered steps; pass "
                "steps=sl.Steps(batches_per_step, total=...) to sl.load"
            )
        by_length, tokens = self.context.batch_spec.recipe._by_length, None
        if not by_length:
            batch = self.context.batch_spec  # masks that only CausalLM asks for do not count
            masks = {LOSS_MASK, *(batch.fields.keys() - batch.named if batch.named else ())}
            ragged = [n for n, own in types.items() if own.kind == "ragged" and n not in masks]
            if "tokens" in ragged or ("tokens" in types and types["tokens"].shape):
                tokens = "tokens"
            elif len(ragged) == 1:
                tokens = ragged[0]
        if mix and mix.unit == "tokens" and not (by_length or tokens):
            raise ConfigError(
                'unit="tokens" cannot tell which field has them: with a number of rows a batch, '
                "the stored field `tokens` counts, or else the only ragged one; choose that one "
                "with fields=[...], or use sl.Buckets(size, by=...)"
            )
        weights = [weight for _, weight in mix.sources] if mix else [1.0]
        lengths_vary = types[tokens].kind == "ragged" if tokens else by_length
        return Shares(
            names=(mix and mix.names) or tuple(map(str, range(len(weights)))),
            named=bool(mix and mix.names),
            schedules=(mix and mix.schedules) or tuple(((0, weight),) for weight in weights),
            unit=mix.unit if mix else "rows",
            tokens=tokens,
            lengths_vary=lengths_vary,
            in_tokens=lengths_vary and mix is not None and mix.unit == "tokens",
        )
