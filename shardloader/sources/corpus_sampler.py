"""`CorpusSampler`: the shares and the order in which a loader goes through its sources."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from shardloader.arguments import copy_with
from shardloader.errors import CheckpointError, ConfigError
from shardloader.formats.info import collector_paused, some_of
from shardloader.plan.position import Fingerprint, Position, Rules, SourceIdentity
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.requests import Shares, WindowRequest
from shardloader.plan.steps.settings import Steps
from shardloader.plan.windows import (
    GROUPED,
    SCATTERED,
    SHARDS_TOGETHER,
    SHARE_DIGITS,
    Layout,
    MixedLayout,
    exact_shares,
    quotas,
)
from shardloader.sources.corpus import Corpus, describe_all
from shardloader.sources.cut_corpus import CutCorpus, default_order, epoch_shares
from shardloader.sources.identity import data_fingerprint, source_identity
from shardloader.sources.lengths import LengthScan, ScannedSource
from shardloader.sources.shard import Tasks

# A state tells of this many windows with guessed lengths, and of four more for each lane.
_GUESSES_KEPT = 64


@dataclass(eq=False, kw_only=True)
class CorpusSampler:
    """Everything that decides which rows form each window, and what has been learned for that. A
    checkpoint may bring other rules, for which `following` makes a copy."""

    corpus: Corpus
    recipe: Recipe
    #: The stored fields whose lengths the recipe goes by, or else the one that has the `tokens`.
    by: tuple[str, ...]
    tokens: str | None
    shuffle: bool
    seed: int
    window: int | None
    steps: Steps | None
    #: Whether the rows that count as tokens differ in length.
    lengths_vary: bool
    #: How each source is shuffled: as a checkpoint or pickle says, or else by default.
    order: tuple[str, ...] | None = None
    #: Whether a mix carries fractions of rows from epoch to epoch. It is known with `order`.
    carries: bool = False
    #: As in `Rules`. None leaves it to the settings.
    fine: bool | None = None
    #: Of all sources together under None, and of each that has been needed on its own.
    scans: dict[int | None, LengthScan] = field(default_factory=dict, repr=False)
    #: The recipe that the run began with, if it was another. The pieces are cut for that one.
    first_recipe: Recipe | None = None
    #: By their seeds, the latest windows whose plans guessed the lengths of these skipped shards.
    guessed: dict[int, list[str]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self._epochs = not (self.steps and self.steps.total)
        self._identities: list[SourceIdentity] = []
        mix = self.corpus.mix
        if self.fine is None:
            self.fine = bool(mix) and self.shuffle and not self._epochs
        self._weights = [weight for _, weight in mix.sources] if mix else [1.0]
        unit, names, schedules = (mix.unit, mix.names, mix.schedules) if mix else ("rows", (), ())
        if schedules and self._epochs:
            raise ConfigError(
                "a schedule of weights needs one stream of numbered steps; pass "
                "steps=sl.Steps(batches_per_step, total=...) to sl.load"
            )
        if unit == "tokens" and not (self.recipe._by_length or self.tokens):
            raise ConfigError(
                'unit="tokens" cannot tell which field has them: with a number of rows a batch, '
                "the stored field `tokens` counts, or else the only ragged one; choose that one "
                "with fields=[...], or use sl.Buckets(size, by=...)"
            )
        self.shares = Shares(
            names=names or tuple(map(str, range(len(self._weights)))),
            named=bool(names),
            schedules=schedules or tuple(((0, weight),) for weight in self._weights),
            unit=unit,
            tokens=self.tokens,
            lengths_vary=self.lengths_vary,
            in_tokens=self.lengths_vary and unit == "tokens",
        )

    def fingerprint(self, rules: bool | str, tail: str | None) -> Fingerprint:
        corpus, shares = self.corpus, self.shares
        if corpus.fingerprint is None and not corpus.unknown:
            corpus.fingerprint = data_fingerprint(corpus)
        if corpus.fingerprint and self.steps and not self._identities:
            self._identities = [source_identity(corpus, *own) for own in enumerate(shares.names)]
        settings: dict[str, Any] = {"batches": repr(self.recipe), "by": list(self.by)}
        settings |= {"shuffle": rules, "seed": self.seed, "window": self.window, "tail": tail}
        if corpus.mix:
            settings |= {"weights": list(self._weights), "rows": corpus.mix.rows}
        if shares.unit == "tokens":
            settings |= {"unit": shares.unit, "tokens": shares.tokens}
        return Fingerprint(corpus.fingerprint or {}, settings, self._identities)

    def source_rows(self) -> dict[str, int]:
        """The rows of each source of a named mix, as far as they are known."""
        names = self.shares.names if self.shares.named else ()
        return {name: self.corpus.pass_rows(number) for number, name in enumerate(names)}

    def known_order(self) -> tuple[str, ...]:
        """How each source is shuffled. Call it only once the headers of all shards are read."""
        if self.order is None:
            corpus, in_tokens = self.corpus, self.shares.in_tokens
            order = (GROUPED,) * len(corpus.sources)
            if self.shuffle:
                by_length = bool(self.by) or (in_tokens and not self._epochs)
                lanes = self.steps.lanes if self.steps and not self._epochs else None
                settings = corpus, self.recipe, self.window
                order = default_order(*settings, by_length=by_length, lanes=lanes)
            if corpus.mix and self._epochs:
                exact = exact_shares(self._weights, sum(epoch_shares(corpus)))
                self.carries = in_tokens or any(round(share, SHARE_DIGITS) % 1 for share in exact)
            self.order = order
        return self.order

    def rules(self) -> Rules | None:
        """Those that are its own, or None until they are known."""
        chunks = any(shard.without_chunks() is not shard for shard in self.corpus.in_memory())
        rules = Rules(self.shuffle, fine=bool(self.fine), chunks=chunks)
        if not (self.shuffle or self.corpus.mix):
            return rules
        if self.corpus.unknown and self.order is None:
            return None
        # A run with a total may gain sources, which must not be taken for grouped ones.
        named = set(self.known_order()) != {GROUPED} or (self.shuffle and not self._epochs)
        return rules._replace(orders=self.known_order() if named else (), carry=self.carries)

    def following(self, rules: Rules) -> "CorpusSampler":
        """With these rules, as far as it can have them."""
        sampler, corpus = self, self.corpus
        if not rules.chunks and any(s.without_chunks() is not s for s in corpus.in_memory()):
            shards = [shard.without_chunks() for shard in corpus.shards]
            corpus = copy_with(corpus, shards=shards, fingerprint=None)
            sampler = replace(self, corpus=corpus, order=None, scans={})
        sources = len(corpus.sources)
        order = rules.orders or (GROUPED,) * sources
        possible = {*SHARDS_TOGETHER} if self.shuffle else {GROUPED}
        if (self.shuffle or corpus.mix) and len(order) <= sources and {*order} <= possible:
            if len(order) < sources:  # the mix has gained some
                order += sampler.known_order()[len(order) :]
            known = sampler.order if corpus.unknown else sampler.known_order()
            if (order, rules.carry, rules.fine) != (known, sampler.carries, sampler.fine):
                kept = {"order": order, "carries": rules.carry, "fine": rules.fine}
                return copy_with(sampler, **kept, scans={})
        return sampler

    def at(self, position: Position) -> "CorpusSampler":
        """The one to use from a position on. It differs if training began with another recipe."""
        if not (self.steps and (position.history or self.first_recipe)):
            return self
        from shardloader.plan.steps.earlier_recipes import first_recipe

        if (first := first_recipe(position, self.recipe)) == self.first_recipe:
            return self
        return copy_with(self, first_recipe=first, scans={})

    def new_scan(self, by: tuple[str, ...], source: int | None) -> LengthScan:
        """A new scan of one source, or with None of all. It has no lengths until its `take`."""
        with collector_paused():
            cut = CutCorpus(
                self.corpus,
                self.first_recipe or self.recipe,
                self.known_order(),
                window=self.window,
                by_length=bool(self.corpus.sized_by or by),
                source=source,
                lanes=self.steps.lanes if self.steps and source is not None else 1,
                fine=bool(self.fine),
            )
        if cut.shares:
            cut.shares = self._mix_shares(self._weights)
        return LengthScan(cut, self.recipe, by)

    def take_scan(self, source: int | None, workers: Tasks) -> None:
        """Add one to `scans`, unless it is there."""
        if source not in self.scans:
            counts_tokens = source is not None and self.shares.in_tokens
            by = (self.tokens,) if self.tokens and counts_tokens else self.by
            describe_all(self.corpus, len(by) == 1, workers)
            (scan := self.new_scan(by, source)).take(workers)
            if self.shuffle:
                self.corpus.warn_if_unmixed(scan.cut.window)
            self.scans[source] = scan

    def layout(self, epoch: int, source: Callable[[int], ScannedSource]) -> Layout | MixedLayout:
        """An epoch's windows, once all sources are scanned. Weights that are of tokens become
        weights of rows by the mean length of each `source`."""
        cut = self.scans[None].cut
        if self.shares.in_tokens and not cut.weighed_by_tokens:
            weights = [w and w / source(n).mean_length() for n, w in enumerate(self._weights)]
            cut.shares, cut.weighed_by_tokens = self._mix_shares(weights), True
        return cut.layout(epoch, self.seed if self.shuffle else None)

    def _mix_shares(self, weights: Sequence[float]) -> Sequence[Fraction | int]:
        """The rows that each source has in an epoch, on average. Unless the mix `carries`, they
        are rounded alike in every epoch."""
        rows = sum(epoch_shares(self.corpus))
        return exact_shares(weights, rows) if self.carries else quotas(weights, rows)

    def note_guesses(self, seed: int, names: set[str]) -> None:
        """The window with this seed was planned with guessed lengths for these shards."""
        self.guessed.pop(seed, None)
        if names:
            self.guessed[seed], lanes = sorted(names), self.steps.lanes if self.steps else 0
            for old in list(self.guessed)[: -_GUESSES_KEPT - 4 * lanes]:
                self.guessed.pop(old, None)

    def unread(self) -> list[str] | None:
        """The names of skipped shards whose lengths are unknown, and `seed:name` for each shard
        whose lengths a window has guessed. None if no skip can change the batches."""
        if not (self.corpus.skip and (self.by or self.steps)):
            return None
        guessed = (f"{seed}:{name}" for seed, own in list(self.guessed.items()) for name in own)
        return sorted({*self._unmeasured(), *guessed})

    def check_unread(self, then: list[str] | None, begun: Sequence[WindowRequest]) -> None:
        """`then` is what `unread` gave when a state was saved, if the state tells. `begun` are the
        windows that had given batches by then, and have been planned again now."""
        changed, noted = set[str](), set(then or ())
        for seed in (window.cutting.seed for window in begun):
            before = {note.partition(":")[2] for note in noted if note.startswith(f"{seed}:")}
            changed |= before ^ set(self.guessed.get(seed, ()))
        if then is not None or GROUPED not in self.known_order():
            now = self._unmeasured()
            changed |= now - noted
            # Mixes and lanes meet some such shards only as they go, and may not know of all yet.
            if not (self.corpus.mix or self.steps) or {*self.known_order()} == {SCATTERED}:
                changed |= (noted - now) & {shard.name for shard in self.corpus.shards}
        if changed:
            raise CheckpointError(
                f"the lengths of the rows in {some_of(sorted(changed))} could be read either now "
                "or when the checkpoint was saved, but not both times, so the next batches would "
                "have other rows; put the files back as they were, or start the epoch afresh with "
                "set_epoch. After `shardloader index`, a bad shard loses only its rows"
            )

    def _unmeasured(self) -> set[str]:
        shards = self.corpus.shards
        return {shards[n].name for scan in list(self.scans.values()) for n in list(scan.unmeasured)}
