"""What a checkpoint says of a loader's data, so that it is refused for other data."""

import copy

from shardloader.formats.info import some_of
from shardloader.plan.choices import digest_of
from shardloader.plan.position import SourceIdentity, checksums, digest
from shardloader.sources.corpus import Corpus
from shardloader.sources.in_memory import MemoryShard
from shardloader.sources.shard import PairedShard, Shard


def data_fingerprint(corpus: Corpus) -> dict[str, int | str]:
    """Names, rows, and the sizes and blocks from which windows are laid out."""
    shards: list[object] = [[source.stop for source in corpus.sources]]
    files: list[Shard] = []
    for shard in corpus.shards:
        assert shard.info
        members = shard.members.values() if isinstance(shard, PairedShard) else [shard]
        files += sorted(members, key=lambda member: member.name)
        shards.append([shard.name, shard.info.data_bytes, shard.info.blocks, shard.info.sliceable])
        shards += shard.identity()
    bad = {problem.shard for problem in corpus.problems}
    unreadable = some_of([shard.name for shard in corpus.shards if shard.path in bad], 3)
    chosen = [choice and choice.digest for choice in corpus.choices]
    held = [f for f in files if isinstance(f, MemoryShard) and f.info and not f.info.listing_only]
    contents = [file.memory.content for file in held]
    return {
        **({"chosen rows": digest(chosen)} if chosen else {}),
        **({"values of by": digest_of(corpus.sizes)} if corpus.sized_by else {}),
        "shards": len(corpus.shards),
        "rows": sum(corpus.rows),
        "names and sizes": digest(shards),
        **checksums([file.info.checksum for file in files if file.info], contents),
        **({"unreadable, and in no manifest": unreadable} if unreadable else {}),
    }


def source_identity(corpus: Corpus, number: int, name: str) -> SourceIdentity:
    """From the fingerprint that the source would have alone."""
    own, alone = corpus.sources[number], copy.copy(corpus)
    alone.shards, alone.sources = corpus.shards[own.start : own.stop], [range(len(own))]
    alone.choices = [choice] if (choice := corpus.choice(number)) else []
    if corpus.sized_by:
        alone.sizes = corpus.sizes[sum(corpus.rows[: own.start]) :][: sum(alone.rows)]
    data = data_fingerprint(alone)
    sums = str(data.pop("checksums", ""))
    return SourceIdentity(name, corpus.pass_rows(number), digest(data), sums)
