"""Why a tier of `load` is slow, and what would give it less to do. A profile's advice quotes it."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardloader.collate.decoders.array import Array
from shardloader.collate.decoders.audio import Audio
from shardloader.collate.labels import name_of
from shardloader.columns.fetched import READING
from shardloader.columns.kernel import NATIVE
from shardloader.debug.profiling.text import size
from shardloader.formats.storage.cache import DownloadCache
from shardloader.loader.shard_reader import ShardSpec
from shardloader.memory.host import default_budget
from shardloader.sources.files import FilesShard
from shardloader.sources.shard import Shard

LARGER_BATCHES = "use larger batches, since this cost comes with each batch"
HANDING_OVER, CONVERTING = "Handing over batches", "Converting and pinning"
_PREP = "`shardloader prep SOURCE --out FOLDER`"
_FEWER_FIELDS = "choose fewer or narrower `fields`"
_PROCESSES = 'pass `workers="processes"`, since threads wait for the GIL'
_MANY_COLUMNS = 16
_MUCH_BLOCKING = 0.25
# Room for shards that are larger than those seen, and for what the cache spends on each.
_MARGIN = 1.25


class TierStats(NamedTuple):
    """What was measured of a tier that holds the loop up. The loader itself is the tier ""."""

    tier: str
    function: str | None  # the one that took most of its time, if any did
    blocked: float  # the share of its time in which it needed no core
    from_disk: bool  # whether the loader has read data that were not in the page cache
    rows: int  # that the loader has loaded, and their bytes
    nbytes: int
    cache_capacity: int

    @property
    def waits(self) -> bool:
        return self.blocked > 0.5


class Cause(NamedTuple):
    """`doing` is the subject of a sentence. The other phrases are in the imperative."""

    doing: str
    setting: str | None = None  # an argument or variable that helps, other than more workers
    remedy: str | None = None  # a change of the code or the data
    most_workers: int | None = 0  # that could share the work, if there is a limit
    note: str = ""


def can_use_threads(spec: ShardSpec) -> bool:
    """Whether `workers="auto"` means threads."""
    return NATIVE and not spec.calls_user and spec.options.timeout is None


def find_cause(spec: ShardSpec, work: TierStats) -> Cause:
    if work.tier == "plan":
        return _planning(spec)
    if work.tier == "sample":
        return Cause("Shuffling windows and cutting them into batches", "use a smaller `window`")
    if work.tier == "load":
        return _loading(spec, work)
    if cause := _in_function(spec, work) or _many_columns(spec):
        return cause
    if work.tier == "batch":
        return _gathering(spec, work)
    if work.tier == "pin":
        return Cause(CONVERTING, f"{_FEWER_FIELDS}, or larger batches")
    return Cause(HANDING_OVER, _threads_instead(spec) or LARGER_BATCHES)


def _planning(spec: ShardSpec) -> Cause:
    doing = "Scanning the source, once before the first batch,"
    files = [s for s in spec.corpus.shards if not (s.in_memory or isinstance(s, FilesShard))]
    if all(shard.info and shard.info.checksum for shard in files):
        return Cause(doing, remedy="a longer run pays it only once")
    upload = ", and upload it with the shards" * any(shard.remote for shard in files)
    return Cause(doing, remedy=f"write a manifest with `shardloader index FOLDER`{upload}")


def _many_columns(spec: ShardSpec) -> Cause | None:
    """Each array of a batch is a Python object, which costs more than a few numbers do."""
    context = spec.context
    scalars = [
        str(field.stored_name)
        for field in context.stored_fields.values()
        if isinstance(field.stored_name, str)
        and (stored := context.schema.get(field.stored_name))
        and (stored.kind, stored.shape) == ("dense", ())
    ]
    if len(scalars) < _MANY_COLUMNS:
        return None
    names = json.dumps(scalars[:2], ensure_ascii=False)[1:-1] + ", ..."
    return Cause(
        f"Making an array for each of {len(scalars):,} columns in every batch",
        f'put them side by side in one: `fields={{"x": sl.Field([{names}], dtype="float32")}}`, '
        "or leave out those that you do not need",
    )


def _loading(spec: ShardSpec, work: TierStats) -> Cause:
    shards = spec.corpus.shards
    remote = [shard for shard in shards if shard.remote]
    if remote and work.waits:
        return _downloading(spec, work, remote)
    if work.waits and work.from_disk:
        return _cold("Reading shards from the disk")
    if any(shard.info and not shard.info.sliceable for shard in shards):
        doing, remedy = "Decoding compressed shards", f"rewrite them uncompressed with {_PREP}"
    elif remote:
        doing, remedy = "Copying shards out of the download cache", "load a local copy of them"
    else:
        doing = "Converting data in memory" if shards[0].in_memory else "Opening shards"
        return Cause(doing, _larger_cache(spec, work), "only the first epoch pays for it")
    setting = _larger_cache(spec, work)
    once = "Only the first epoch pays for it, since the cache holds them all."
    note = once if setting is None and _cache_bytes(spec, work) <= work.cache_capacity else ""
    return Cause(doing, setting, f"{remedy}, so that they are mapped", len(shards), note)


def _downloading(spec: ShardSpec, work: TierStats, remote: Sequence[Shard]) -> Cause:
    doing, remedy = "Downloading shards", "copy them to a local disk"
    total, capacity = sum(s.info.file_bytes for s in remote if s.info), DownloadCache().capacity
    if total <= capacity:
        note = (
            "Later epochs and runs find them in the download cache. More workers help only until "
            "the network is full."
        )
        return Cause(doing, None, remedy, len(remote), note)
    setting = (
        f"set `SHARDLOADER_CACHE_BYTES={_mebibytes(total * _MARGIN)}M`: the download cache is too "
        f"small, with {size(capacity)} for {size(total)}, so shards are downloaded again and again"
    )
    return Cause(doing, setting, remedy, len(remote))


def _cold(doing: str) -> Cause:
    return Cause(
        doing,
        remedy="keep the data on a faster disk",
        note="Later epochs are served from the system's page cache, if the data fit in memory.",
    )


def _cache_bytes(spec: ShardSpec, work: TierStats) -> float:
    """What the chosen fields of all rows would take, to judge by those that were loaded."""
    return work.nbytes / max(work.rows, 1) * sum(spec.corpus.rows)


def _larger_cache(spec: ShardSpec, work: TierStats) -> str | None:
    needed, capacity = _cache_bytes(spec, work), work.cache_capacity
    budget = spec.options.memory_budget or default_budget()
    # The cache has three quarters of the budget, and the default budget a quarter of the memory.
    wanted = needed * _MARGIN * 4 / 3
    if needed <= capacity or wanted > max(2 * default_budget(), budget):
        return None
    larger = f"memory_budget={_mebibytes(wanted)} * 2**20"
    if spec.cache:
        why = f"the cache is too small, with {size(capacity)} for {size(needed)}"
        return f"pass `{larger}`: {why}, so every epoch loads them again"
    arguments = "cache=True" + f", {larger}" * (wanted > budget)
    return f"pass `{arguments}`: without the cache, every epoch loads them again"


def _mebibytes(nbytes: float) -> int:
    return math.ceil(nbytes / 2**20)


def _in_function(spec: ShardSpec, work: TierStats) -> Cause | None:
    context, name = spec.context, work.function
    if decoder := next((d for d in context.decoders.values() if d._label == name), None):
        remedy = "store the images as JPEG files that are little larger than `size`"
        if isinstance(decoder, Audio):
            remedy = "store the sounds as WAV files, at the `rate` that you ask for"
        elif isinstance(decoder, Array):
            remedy = "write the arrays into shards once, with `sl.ShardWriter`, and load those"
        return _needing_the_gil(spec, work, f"Decoding in `{name}`", remedy)
    if name == READING or (name is None and work.waits and _reads_files(spec)):
        return _reading_files(spec, work)
    if context.datasets and name == context.datasets.label:
        remedy = "make it cheaper, or write its items once with `sl.ShardWriter` and load those"
        if work.waits:
            remedy = "give the dataset a `__getitems__` that fetches a batch's rows in one request"
    elif context.transform and name == name_of(context.transform):
        remedy = "do its work once, as with `shardloader prep --transform`"
        if not work.waits:
            remedy = f"move its work to a vectorised `batch_transform`, or {remedy}"
    elif name is not None:
        remedy = "make it quicker" + ", or do its work on the accelerator" * (not work.waits)
    else:
        return None
    return Cause(f"`{name}`", None, remedy, None)


def _reads_files(spec: ShardSpec) -> bool:
    """Whether rows are files or members of tars, which are read only for their batch."""
    if any(decoder.root for decoder in spec.context.decoders.values()):
        return True
    return any(isinstance(s, FilesShard) or ".tar" in s.name for s in spec.corpus.shards)


def _reading_files(spec: ShardSpec, work: TierStats) -> Cause:
    if any(shard.remote for shard in spec.corpus.shards):
        remedy = f"copy them to a local disk, or pack them into shards with {_PREP}"
        return Cause("Fetching remote files for each batch", None, remedy, None)
    remedy = f"pack them into shards with {_PREP}" if _reads_files(spec) else _FEWER_FIELDS
    return _needing_the_gil(spec, work, "Reading each row's file", remedy)


def _needing_the_gil(spec: ShardSpec, work: TierStats, doing: str, remedy: str) -> Cause:
    """For work that takes the GIL several times a row. More threads would only wait too."""
    if spec.options.threads and work.blocked >= _MUCH_BLOCKING and not work.from_disk:
        return Cause(doing, _PROCESSES, remedy)
    return Cause(doing, None, remedy, None)


def _gathering(spec: ShardSpec, work: TierStats) -> Cause:
    if work.waits and work.from_disk:
        return _cold("Reading rows from the disk")
    if spec.context.datasets:
        remedy = "return arrays rather than lists, or write the items once with `sl.ShardWriter`"
        return Cause("Batching the dataset's items", None, remedy, None)
    if spec.context.transform:
        remedy = "move its work to a `batch_transform`, which leaves the rows to the kernel"
        return Cause("Passing each row through `transform`", None, remedy, None)
    doing = "Gathering and padding rows"
    if not can_use_threads(spec):
        return Cause(doing, None, _FEWER_FIELDS, None)
    return Cause(doing, _threads_instead(spec), _FEWER_FIELDS)


def _threads_instead(spec: ShardSpec) -> str | None:
    if can_use_threads(spec) and not (spec.options.threads or spec.context.decoders):
        return 'pass `workers="auto"`, whose threads work ahead and have no batches to send'
    return None
