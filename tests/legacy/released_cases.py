"""What `record.py` builds with the released code, and the tests build again with today's.

Recorded pickles name the functions and classes of this module, so none may be renamed or changed.
"""

import collections
import hashlib
import itertools
import random

import numpy as np

import shardloader as sl
from shardloader import batchify, pipes
from shardloader.gluon import batchify as gluon_batchify
from shardloader.gluon import loading as gluon

#: Stands for the data's folder in what is recorded. The real one is given the same length, so that
#: one can replace the other inside a pickle.
PLACEHOLDER = "/placeholder".ljust(200, "_")
#: Elements that are taken before a position is saved, and the most that are compared.
TAKEN, MOST = 3, 40

Pair = collections.namedtuple("Pair", "ids label")


def plain(value):
    if hasattr(value, "asnumpy"):
        return "mxnet", plain(value.asnumpy())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.tolist()
    if isinstance(value, dict):
        # The releases had no mark on the filler of last="pad".
        return {key: plain(part) for key, part in value.items() if key != "_valid"}
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(part) for part in value]
    return value


def digest(value):
    """Of the structure, dtypes, shapes and values."""
    return hashlib.sha256(repr(plain(value)).encode()).hexdigest()[:8]


def digests(elements, count=None):
    """One for each element. A ZeroDivisionError takes the place of one."""
    found, elements = [], iter(elements)
    while len(found) != count:
        try:
            found.append(digest(next(elements)))
        except ZeroDivisionError:
            found.append("error")
        except StopIteration:
            break
    return found


def opened(pipe):
    """An indexed pipe builds a stage as it is opened, which remembers this line."""
    return iter(pipe)


def jitter(row):
    return {**row, "ids": row["ids"][::-1], "noise": np.random.rand() + random.random()}


def total(batch):
    return batch["x"].sum(axis=1), np.random.randint(1000)


def open_first(paths, scale=1):
    dataset = sl.NumpyDataset(paths[0])
    return [(ids * scale, label) for ids, label in dataset]


def open_bare(path):
    return sl.NumpyDataset(path)


def by_length(dataset, size):
    return sl.FixedBucketSampler([len(row[0]) for row in dataset], size, 2, shuffle=True)


class Rotating:
    """A file sampler with a state of its own."""

    def __init__(self):
        self.turn = 0

    def __iter__(self):
        self.turn += 1
        return iter([(self.turn + n) % 3 for n in range(3)])


def loaders(folder, workers=0):
    """A function that makes each loader."""
    shards, files = f"{folder}/shards", f"{folder}/files/*.npz"
    tokens = sl.Tokens(f"{folder}/tokens.bin", 8, 5, "uint16", 4)
    ragged = {"fields": ["ids", "label"], "shuffle": True, "seed": 3, "window": 40}
    casts = {
        "in": sl.Field("ids", dtype="int64", pad=-1, mask="mask"),
        "labels": sl.Field("ids", pad=-100),
        "x": sl.Field(dtype="float64"),
    }
    mix = sl.Mix([(shards, 3), (f"{folder}/rows.parquet", 1)], rows=70)
    counts = {"num_dataset_workers": int(workers != 0), "num_batch_workers": int(workers != 0)}
    padded = batchify.Tuple(batchify.Pad(-1), batchify.Stack("int64"))

    def load(*args, **options):
        return lambda: sl.load(*args, **{"workers": workers, "ranks": None, **options})

    def full(*args, **options):
        return lambda: sl.DatasetLoader(files, *args, **counts, **options)

    def in_gluon(output):
        fns = gluon_batchify.Tuple(gluon_batchify.Pad(), gluon_batchify.List())
        sampler = sl.SplitSampler(3, seed=1)
        return gluon.DatasetLoader(
            files, sampler, open_bare, by_length, None, {"size": 4}, fns, output=output
        )

    return {
        "rows": load(shards, 16),
        "rows padded": load(shards, sl.Rows(16, "pad"), index=True, shuffle=True, window=32),
        "rows dropped": load(shards, sl.Rows(16, "drop"), fields=casts, shuffle=True),
        "buckets": load(shards, sl.Buckets(8, 3, by="ids", round_to=4), **ragged),
        "widths": load(
            shards, sl.Buckets(8, widths=[4, 8], last="pad", too_long="truncate"), **ragged
        ),
        "two lengths": load(shards, sl.Buckets(8, 2, by=["ids", "tags"]), shuffle=True),
        "budget": load(shards, sl.Budget(64, by="ids", max_rows=12), index=True, **ragged),
        "packed": load(shards, sl.Packed(10, 3, too_long="drop"), **ragged),
        "parquet": load(
            f"{folder}/rows.parquet", 8, fields={"text": "text", "gap": sl.Field(fill=-1)}
        ),
        "mix": load(mix, sl.Budget(64), index=True, **ragged),
        "tokens": load(tokens, 8, shuffle=True),
        "paired": load({"a": f"{folder}/a-*.npy", "b": f"{folder}/b-*.npy"}, 4, shuffle=True),
        "transform": load(shards, sl.Buckets(8, 2), transform=jitter, **ragged),
        "batch transform": load(shards, 16, fields=["x"], batch_transform=total, cache=False),
        "rank": load(shards, 7, fields=["label"], shuffle=True, ranks=sl.Ranks(1, 3)),
        "undescribed": load(files, 8, allow_pickle=True, shuffle=True, memory_budget=1 << 26),
        "damaged": load(f"{folder}/damaged", 4, on_error="skip"),
        "full": full("random", None, sl.Buckets(4, 2), batchify_fn=padded, circle_length=2),
        "full with functions": full(
            sl.SplitSampler(3),
            open_first,
            by_length,
            {"scale": 2},
            {"size": 4},
            padded,
            dataset_cached=True,
            num_max_dataset_cached=2,
            seed=5,
        ),
        "foreign sampler": lambda: full(Rotating(), None, sl.Rows(8), batchify_fn=padded)(),
        "gluon": lambda: in_gluon("numpy"),
        "gluon to mxnet": lambda: in_gluon("mxnet"),
    }


def double(x):
    return 2 * x


def noisy(x):
    return x + np.random.rand()


class Unrebuildable(ZeroDivisionError):
    def __init__(self, one, other):
        super().__init__(f"{one} and {other}")


def invert(x):
    if x == TAKEN + 1:
        raise Unrebuildable(x, x)
    return 1 / (x - TAKEN)


def parity(x):
    return x % 2


def both_signs(x):
    yield from (x, -x)


def copies(x):
    return [x] * x


def shuffled_range(n):
    return pipes.iterable(range(n)).shuffle(2)


def as_row(x):
    return {"x": np.arange(3) * x, "pair": (x, str(x))}


def ramp(x):
    return np.arange(x * 7 % 5 + 1)


def squares():
    return (n * n for n in range(9))


class Chunked:
    def chunk_count(self):
        return 5

    def read_chunk(self, index):
        return [(index, n) for n in range(2 * index)]


class RunningSum(pipes.IterPipe):
    def __init__(self, source):
        self.source = source

    class Cursor(pipes.Cursor):
        def start(self):
            self.source, self.total = self.open(self.pipe.source), 0

        def next(self):
            self.total += next(self.source)
            return self.total


def stages():
    """Pipes that have every built-in stage among them."""

    def numbers(count=12):
        return pipes.iterable(range(count))

    table = pipes.sequence(list("abcdefgh"))
    left, right = numbers().map(ramp).fork(2)
    even, odd = numbers().demux(2, parity)
    long = numbers()
    for _ in range(20):
        long = long.map(double)
    return {
        "array": pipes.iterable(np.arange(24).reshape(8, 3)),
        "generator function": pipes.iterable(squares),
        "endless": pipes.iterable(itertools.count).filter(parity),
        "sampler": pipes.iterable(sl.RandomSampler(5)).repeat(2),
        "long chain": long,
        "seeded map": numbers().map(noisy, seed=3),
        "processes": numbers().map(noisy, workers=1, timeout=100),
        "waiting error": numbers().map(invert, 2, threads=True),
        "flat_map": numbers(4).flat_map(copies).flat_map(both_signs),
        "flat_map pipe": numbers(6).flat_map(shuffled_range),
        "shuffle": numbers().shuffle(4, seed=7).repeat(2),
        "batch": numbers().map(as_row).batch(2).unbatch().batch(2, drop_last=True),
        "bucket": numbers().map(ramp).bucket(2, batchify_fn=batchify.Pad(), buffer_size=4),
        "take": numbers().repeat().shard(3, 1).take(7),
        "prefetch": numbers().shuffle(3).prefetch(3),
        "convert": numbers().batch(2).convert("numpy", pin_memory=True),
        "spec": numbers().with_spec(pipes.ArraySpec(int)),
        "concat": pipes.concat(odd, numbers(1), even),
        "mux": pipes.mux(numbers(1), numbers(4), table),
        "fork": pipes.zip({"a": (left, numbers()), "b": right.batch(1, list)}),
        "indexed": table.map(double).batch(2, list),
        "to_map": numbers().to_map(str),
        "to_iter": table.to_iter(sl.RandomSampler(8)).repeat(2),
        "index stream": table.to_iter(numbers(8).shuffle(5)),
        "chunks": pipes.chunks(Chunked(), sl.RandomSampler, sl.RandomSampler, 3, 2, threads=True),
        "split": numbers(30).shuffle(4).repeat(2).split(4)[3],
        "own stage": RunningSum(numbers()),
    }


def loader_pipes(folder):
    """A function that makes each pipe over a loader."""
    made = loaders(folder)
    return {
        "loader": lambda: made["buckets"]().pipe,
        "loader in a chain": lambda: made["rank"]().pipe.repeat(2).shuffle(3),
        "full loader": lambda: made["full"]().pipe,
        "loader's split": lambda: made["budget"]().pipe.split(2)[1],
        "full loader's split": lambda: made["full with functions"]().pipe.split(2)[0],
    }


def served(folder):
    """The datasets of the service."""
    made = loaders(folder)
    arrays = pipes.iterable(np.zeros((45, 8000)) + np.arange(45)[:, None]).batch(5).map(double)
    return {"loader": made["buckets"]().pipe, "full": made["full"]().pipe, "pipe": arrays}


def values(folder):
    """Smaller things that pickle, each with a function that gives elements from it."""
    lengths = [n * 7 % 11 + 1 for n in range(30)]
    rows = [Pair(np.arange(length), length) for length in lengths[:4]]
    shards, made = f"{folder}/shards", {}

    def loaded(source, batches=8, **options):
        with sl.load(source, batches, workers=0, **{"ranks": None, **options}) as loader:
            return list(loader)

    for recipe in [
        sl.Rows(16, "pad"),
        sl.Buckets(8, widths=[4, 16], by="ids"),
        sl.Budget(64, by="ids", round_to=2),
        sl.Packed(16, 2, by="ids"),
    ]:
        made[type(recipe).__name__] = recipe, lambda r: loaded(shards, r, fields=["ids"])
    made["Tokens"] = sl.Tokens(f"{folder}/tokens.bin", 8, dtype="uint16"), loaded
    made["Mix"] = sl.Mix([(made["Tokens"][0], 1), (made["Tokens"][0], 2)], 20), loaded
    field = sl.Field("ids", dtype="int64", pad=9, mask="mask")
    made["Field"] = field, lambda field: loaded(shards, fields={"in": field})
    made["Ranks"] = sl.Ranks(1, 2, "drop"), lambda ranks: loaded(shards, ranks=ranks)

    for sampler in [
        sl.SequentialSampler(9),
        sl.RandomSampler(9, seed=1),
        sl.DistributedSequentialSampler(20, 2, 1),
        sl.DistributedRandomSampler(20, 2, 1, seed=1),
        sl.SortedSampler(lengths),
        sl.SortedBucketSampler(lengths, 4, shuffle=True, seed=1),
        sl.FixedBucketSampler(lengths, 4, 3, shuffle=True, seed=1),
        sl.BoundedBudgetSampler(lengths, 30, shuffle=True, seed=1),
        sl.SplitSampler(12, 2, 1, seed=1),
        sl.ShardedIterator(sl.SortedBucketSampler(lengths, 2, seed=1), 2, 1),
    ]:
        next(iter(sampler))
        made[type(sampler).__name__] = sampler, lambda sampler: [*sampler, *sampler]
    for scheme in [sl.ConstWidthBucket, sl.LinearWidthBucket, sl.ExpWidthBucket, sl.OptimalBuckets]:
        made[scheme.__name__] = (
            scheme(),
            lambda scheme: list(sl.FixedBucketSampler(lengths, 4, 3, bucket_scheme=scheme)),
        )

    fns = [batchify.Pad(-1, round_to=4), batchify.Stack("int32")]
    made["Tuple"] = batchify.Tuple(fns), lambda fn: fn(rows)
    made["NamedTuple"] = batchify.NamedTuple(Pair, fns), lambda fn: fn(rows)
    made["Dict"] = batchify.Dict({0: batchify.List()}), lambda fn: [fn(rows)]
    made["gluon's Tuple"] = (
        gluon_batchify.Tuple(gluon_batchify.Pad(), gluon_batchify.Stack()),
        lambda fn: [repr(fn)],
    )

    columns = [row.ids for row in rows], np.arange(4), list("abcd"), [{}, {}, None, 1]
    made["ArrayDataset"] = sl.ArrayDataset(*columns), list
    made["SimpleDataset"] = sl.SimpleDataset(rows).transform_first(double), list
    made["NumpyDataset"] = sl.NumpyDataset(f"{folder}/files/0.npz"), list
    made["ArraySpec"] = pipes.ArraySpec("int32", (None, 2)), lambda spec: [repr(spec)]
    return made
