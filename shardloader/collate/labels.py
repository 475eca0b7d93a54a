"""What graphs, profiles and a loader's `repr` say of its source and of its batch workers."""

from collections import Counter

from shardloader.collate.parts import Context
from shardloader.sources.corpus import Corpus
from shardloader.wording import counted


def source_label(corpus: Corpus) -> str:
    counts: Counter[str] = Counter()
    for shard in corpus.shards:
        if shard.info and shard.row_noun:
            counts[shard.row_noun] += shard.info.rows
        else:
            counts["shard"] += 1
    parts = [counted(n, noun) + " in memory" * (noun == "row") for noun, n in counts.items()]
    mixed = f"a mix of {counted(len(corpus.sources), 'source')}: " if corpus.mix else ""
    return mixed + ", ".join(parts)


def batch_label(context: Context) -> str:
    """What each row and then each batch goes through, in order."""
    steps = [
        context.datasets and context.datasets.label,
        *dict.fromkeys(decoder._label for decoder in context.decoders.values()),
        context.transform,
        context.batch_spec.causal,
        context.batch_spec.collate_fn,
        context.batch_transform,
    ]
    return ", ".join(name_of(step) for step in steps if step) or "kernel"


def name_of(step: object) -> str:
    """The name under which a profile lists a function."""
    return step if isinstance(step, str) else getattr(step, "__name__", type(step).__name__)
