"""Chooses how each source is shuffled, and the size of a window."""

from collections.abc import Sequence
from itertools import compress

from shardloader.errors import ConfigError
from shardloader.plan import choices, windows
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.recipes.rows import Rows
from shardloader.plan.windows import BLOCKS, GROUPED, SCATTERED
from shardloader.sources.corpus import Corpus

# To count the batches of scattered pieces by length, every rank holds each row's length.
_MOST_TABULATED_ROWS = 1 << 27


def default_order(
    corpus: Corpus, recipe: Recipe, window: int | None, *, by_length: bool, epochs: bool
) -> tuple[str, ...]:
    """For each source of a shuffled loader, one of the orders in `plan/windows.py`. Without
    `epochs`, a source's order does not depend on the others, which may join the run later."""
    sources = range(len(corpus.sources))
    grouped, rows = (GROUPED,) * len(sources), [corpus.pass_rows(source) for source in sources]
    if epochs and corpus.mix:
        shares = epoch_shares(corpus)
        size = min(window_rows(corpus, sources, recipe, window, grouped), total := sum(shares))
        one_window = sum(compress(rows, shares)) <= size
        in_full = [one_window or shares[n] * size >= rows[n] * total for n in sources]
    else:
        in_full = [rows[n] <= window_rows(corpus, [n], recipe, window, grouped) for n in sources]

    def order_of(source: int) -> str:
        shards = [corpus.shards[number] for number in corpus.sources[source]]
        infos = [shard.info for shard in shards if shard.info and shard.info.rows]
        # A source that a window has in full is mixed as well as it can be. Remote shards are
        # downloaded whole, so a window draws on few.
        if in_full[source] or any(shard.remote for shard in shards):
            return GROUPED
        if not epochs and isinstance(recipe, Rows) and recipe.group is not None:
            from shardloader.sources.groups import mostly_in_stretches

            if mostly_in_stretches(corpus, source, recipe.size):
                return BLOCKS  # Lanes part a group at the end of each piece, so they get few.
        measured = by_length and not corpus.sized_by
        too_many = measured and sum(info.rows for info in infos) > _MOST_TABULATED_ROWS
        return BLOCKS if too_many or not all(info.sliceable for info in infos) else SCATTERED

    return tuple(map(order_of, sources))


def epoch_shares(corpus: Corpus) -> list[int]:
    """The rows that each source of a mix has in an epoch."""
    assert corpus.mix
    weights = [weight for _, weight in corpus.mix.sources]
    weighted = sum(corpus.pass_rows(source) for source, weight in enumerate(weights) if weight)
    return windows.quotas(weights, corpus.mix.rows or weighted)


def window_rows(
    corpus: Corpus, sources: Sequence[int], recipe: Recipe, window: int | None, order: Sequence[str]
) -> int:
    """The rows of a window over all sources, or over one. `window` is the user's."""
    if window is None:
        infos = {source: corpus.infos(source) for source in sources}
        densities = {n: choices.density(corpus.choice(n), own) for n, own in infos.items()}
        every = [info for own in infos.values() for info in own]
        window = windows.default_window(every, min(densities.values()))
        for source in (source for source in sources if order[source] == BLOCKS):
            block, grown = (
                int(n * densities[source]) for n in windows.window_for_blocks(infos[source])
            )
            window = max(window, grown)
            if window < min(2 * block, corpus.pass_rows(source)) > block:
                _refuse_unmixed(corpus, source, block)
    if isinstance(recipe, Rows):  # whole batches, so that only the last can be short
        return max(window // recipe.size, 1) * recipe.size
    return window


def _refuse_unmixed(corpus: Corpus, source: int, block: int) -> None:
    shards = (corpus.shards[number] for number in corpus.sources[source])
    largest = max(shards, key=lambda shard: max(shard.info.blocks if shard.info else (), default=0))
    raise ConfigError(
        f"{largest.path}: a row group, or other part that is decoded at once, has {block:,} rows, "
        "and two of them would take more than 2 GiB, so shuffle=True could mix nothing; pass "
        f"window={min(8 * block, corpus.pass_rows(source))} if there is memory for that, write the "
        "files with a smaller row_group_size, or convert them with `shardloader prep --shuffle`"
    )
