"""For `load`: which stored fields are tokens, and which go along with them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardloader.collate.causal import CausalLM
from shardloader.collate.fields import Field
from shardloader.errors import DataError
from shardloader.memory import guard
from shardloader.plan.recipes.sampling import LOSS_MASK
from shardloader.sources.corpus import Corpus
from shardloader.sources.problems import skippable

_ROWS_COMPARED = 1024


def implied_fields(fields: Mapping[str, Field], causal: CausalLM | None) -> dict[str, Field]:
    """The loss mask, to be read if the source has it. Without it, a `fields` that only renames the
    tokens would train on the prompts too."""
    named = LOSS_MASK in fields or any(field.stored_name == LOSS_MASK for field in fields.values())
    wanted = fields and causal and causal.loss_mask is None and not named
    return {LOSS_MASK: Field(LOSS_MASK)} if wanted else {}


def likely_tokens(
    ragged: Sequence[str], fields: Mapping[str, Field], causal: CausalLM | None
) -> Sequence[str]:
    """The ragged stored fields that `by=None` may mean."""

    def stored(name: object) -> object:
        return fields[name].stored_name if isinstance(name, str) and name in fields else name

    if causal and stored(causal.field) in ragged:
        return [str(stored(causal.field))]
    masks = stored(LOSS_MASK), stored(causal and causal.loss_mask)
    return [name for name in ragged if name not in masks] or ragged


def as_long(corpus: Corpus, one: str, other: str) -> bool:
    """Whether two ragged fields are equally long in the first rows. A batch's shape cannot depend
    on its rows, so those decide, and a later row that differs is an error."""
    options = replace(corpus.options, fields=(one, other))
    for shard in corpus.shards:
        if not (shard.info and shard.info.rows):
            continue
        rows = min(shard.info.blocks[0] or shard.info.rows, _ROWS_COMPARED)
        try:
            columns = guard.guarded(shard.read, 0, rows, options)
        except DataError as error:
            if skippable(error, corpus.skip):
                continue
            raise
        return np.array_equal(columns[one].lengths(), columns[other].lengths())
    return False
