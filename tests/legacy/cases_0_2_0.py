"""What `record_0_2_0.py` builds with release 0.2.0, and the tests build again with today's code.

Recorded pickles name the functions and classes of this module, so none may be renamed or changed.
"""

import hashlib
import random

import numpy as np
import pyarrow as pa
import released_cases as earlier

import shardloader as sl
from shardloader import batchify, pipes

TAKEN, MOST = earlier.TAKEN, earlier.MOST
#: The pixel levels, or thousandths of a sound's full scale, by which decoding libraries may differ.
TOLERANCE = 2


def _comparable(value):
    if type(value).__module__ == "torch":
        return "tensor", str(value.device), _comparable(value.numpy())
    if isinstance(value, np.ndarray) and value.size > 10_000:
        return value.dtype.name, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, dict):
        return {key: _comparable(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_comparable, value))
    return value


def digest(value):
    return earlier.digest(_comparable(value))


def digests(elements, count=None):
    return earlier.digests(map(_comparable, elements), count)


def summary(batches):
    """A digest of each batch. Decoded values are left out of it, and some follow it as numbers."""
    found = []
    for batch in batches:
        name = next((n for n in ("image", "sound") if isinstance(batch, dict) and n in batch), None)
        if name is None:
            found.append(digest(batch))
            continue
        values = batch[name]
        found.append(digest({**batch, name: np.zeros_like(values)}))
        some = values if name == "image" else values[:, 25::100] * 1000
        found += some.round().astype(int).ravel().tolist()
    return [*found, "end"]


def two_loops(loader):
    return summary(loader) + summary(loader)


def columns(rows=60):
    numbers = np.arange(rows)
    ids = [list(range(n, n + n * 7 % 11 + 1)) for n in range(rows)]
    return {"ids": ids, "label": numbers, "score": numbers * 3 % 5, "user": numbers // 4}


class Rows:
    """A dataset that draws random numbers."""

    def __len__(self):
        return 50

    def __getitem__(self, row):
        return {"ids": np.arange(row % 7 + 1) + row, "noise": np.random.rand() + random.random()}


class Pairs(Rows):
    def __getitem__(self, row):
        return np.full(3, row, np.float32), row


def is_good(c):
    return (c["label"] % 3 > 0) & (c["ids_length"] < 11)


def length_and_two(c):
    return c["ids_length"] + 2


def with_labels(row):
    return {**row, "labels": row["ids"][1:] + np.random.randint(9)}


def with_noise(batch):
    return {**batch, "noise": np.random.rand(2) + random.random()}


def fails_on_some(row):
    if row["label"] % 7 == 3:
        raise ValueError("a bad row")
    return row


def with_torch_noise(row):
    import torch

    return {**row, "noise": torch.randint(1000, ()).item()}


def _loading(workers):
    """A function like `sl.load`, which gives a function that makes the loader.

    The source is a function too if making it needs the files or an optional package.
    """

    def load(source, batches, **options):
        options = {"shuffle": True, "seed": 5, "index": True, "window": 24, **options}
        options = {"workers": workers, "ranks": None, **options}
        return lambda: sl.load(source() if callable(source) else source, batches, **options)

    return load


def _sources(folder, load):
    shards, table = f"{folder}/shards", columns()
    ids = {"fields": ["ids", "label"]}
    tokens = f"{folder}/tokens.bin"
    records = np.zeros(40, [("a", "i4"), ("b", "f4", 2)])
    records["a"] = np.arange(40)
    fields = {
        "flat": sl.Field("ids", flat=True),
        "left": sl.Field("tags", pad_side="left", mask="mask"),
        "both": sl.Field(["label", "score"], dtype="float32"),
        "kind": sl.Field(classes=["b", "a"], fill=2),
    }

    def files(name="texts"):
        return sl.Files(f"{folder}/{name}", label="folder")

    def part(name, **options):
        return lambda: sl.split(shards, {"train": 0.7, "val": 0.3}, seed=2, **options)[name]

    return {
        "npy": load(f"{folder}/npy", 8),
        "npy in order": load(f"{folder}/npy", 8, shuffle=False),
        "npy, default window": load(f"{folder}/npy", 8, window=None),
        "npy, larger than the default window": load(f"{folder}/long.npy", 100_000, window=None),
        "npz": load(shards, 8),
        "npz, default window": load(shards, 8, window=None),
        "npz, tiny window": load(shards, 4, window=5, **ids),
        "npz, large window": load(shards, 8, window=64, **ids),
        "npz compressed": load(f"{folder}/compressed", 8),
        "fields": load(shards, 8, fields=fields),
        "Parquet": load(f"{folder}/rows.parquet", 8),
        "Parquet partitions": load(f"{folder}/partitions", sl.Budget(48)),
        "Arrow": load(f"{folder}/arrow", sl.Buckets(6, 2)),
        "tar": load(f"{folder}/tars/*.tar", 5),
        "tar indexed": load(f"{folder}/indexed tars", sl.Budget(24, by="npy")),
        "tar, default window": load(f"{folder}/indexed tars", 5, window=None),
        "tar compressed": load(f"{folder}/tars/*.tar.gz", 5),
        "paired files": load({"a": f"{folder}/npy/*.npy", "b": f"{folder}/npy/*.npy"}, 8),
        "Tokens": load(sl.Tokens(tokens, 8, 5, "uint16", 4), 8),
        "Megatron": load(f"{folder}/megatron/web", sl.Concat(16, 2)),
        "Megatron indexed": load(f"{folder}/indexed megatron", sl.Budget(48)),
        "Documents": load(sl.Documents(tokens, 0, dtype="uint16"), sl.Packed(24, 2)),
        "Documents indexed": load(sl.Documents(f"{folder}/documents", 0, dtype="uint16"), 6),
        "Files": load(files, 4, window=8),
        "Files indexed": load(lambda: files("indexed texts"), 4, window=None),
        "prepared": load(f"{folder}/prepared/train", sl.Budget(32), batch_transform=sl.CausalLM()),
        "array": load(np.arange(120).reshape(60, 2), 8),
        "structured array": load(records, 8),
        "dict": load(table, sl.Buckets(6, 3)),
        "dict, default window": load(table, 8, window=None),
        "Arrow table": load(lambda: pa.table(table), sl.Budget(48)),
        "dataset": load(Pairs(), 8, index=False),
        "Items": load(sl.Items(Rows(), ids_length=np.arange(50) % 7 + 1), sl.Budget(24)),
        "Items, packed": load(sl.Items(Rows(), ids_length=np.arange(50) % 7 + 1), sl.Packed(12, 2)),
        "Items, by an estimate": load(
            sl.Items(Rows(), size=np.arange(50) % 7), sl.Buckets(5, 2, by="size")
        ),
        "Select by function": load(sl.Select(shards, is_good), sl.Buckets(6, 2), **ids),
        "Select by slice": load(sl.Select(shards, slice(5, 90, 2)), 6, window=None, **ids),
        "Select by numbers": load(sl.Select(table, np.arange(0, 60, 2)), 4),
        "split": load(part("train"), 8, **ids),
        "split by group": load(part("val", group="user"), 4, **ids),
        "split stratified": load(part("train", stratify="score"), sl.Budget(48), **ids),
        "Weighted": load(sl.Weighted(shards, "score", rows=70), 8, **ids),
        "Weighted by array": load(sl.Weighted(table, np.arange(60) / 7), sl.Budget(48)),
        "Mix": load(sl.Mix([(shards, 3), (f"{folder}/rows.parquet", 1)], 70), 8, **ids),
        "Mix named": load(_mix(folder, 1, 2), sl.Buckets(8, 2), **ids),
        "Mix by tokens": load(_mix(folder, 2, 1, unit="tokens"), sl.Concat(24, 3), **ids),
        "Mix, default window": load(_mix(folder, 1, 3), 16, window=None, **ids),
        "Mix of datasets": load(sl.Mix([(sl.Items(Rows()), 1), (sl.Items(Rows()), 2)], 40), 8),
        "skipped shard": load(f"{folder}/damaged", 4, on_error="skip", window=8),
        "skipped rows": load(shards, 8, transform=fails_on_some, on_error="skip", **ids),
    }


def _mix(folder, *weights, **options):
    sources = {"web": "shards", "code": "rows.parquet", "books": "arrow"}.items()
    pairs = zip(sources, weights, strict=False)
    return sl.Mix({name: (f"{folder}/{path}", w) for (name, path), w in pairs}, **options)


def _recipes(folder, load):
    def batched(recipe, **options):
        return load(f"{folder}/shards", recipe, **{"fields": ["ids", "label"], **options})

    two = {"fields": ["ids", "tags"]}
    made = {"ids": "ids", "labels": sl.Field(dtype="int64", pad=-100)}
    return {
        "Rows, padded": batched(sl.Rows(16, "pad")),
        "Rows, dropped": batched(sl.Rows(16, "drop")),
        "Buckets": batched(sl.Buckets(6, 3, round_to=4)),
        "Buckets in order": batched(sl.Buckets(6, 2), shuffle=False),
        "Buckets, default window": batched(sl.Buckets(8), window=None),
        "Buckets, dropped": batched(sl.Buckets(4, widths=[4, 9], last="drop", too_long="drop")),
        "Buckets, cut": batched(sl.Buckets(8, widths=[4, 8], last="pad", too_long="truncate")),
        "Buckets by two": batched(sl.Buckets(8, 2, by=("ids", "tags")), **two),
        "Buckets by number": batched(sl.Buckets(8, 2, by="score")),
        "Buckets by function": batched(sl.Buckets(8, 2, by=length_and_two)),
        "Budget": batched(sl.Budget(64, round_to=2, max_rows=9)),
        "Budget, default window": batched(sl.Budget(64), window=None),
        "Budget, cut": batched(sl.Budget(10, too_long="truncate")),
        "Budget by two": batched(sl.Budget(64, by=("ids", "tags")), **two),
        "Budget by number": batched(sl.Budget(600, by="label")),
        "Budget by function": batched(sl.Budget(80, by=length_and_two)),
        "Packed": batched(sl.Packed(24, 2)),
        "Packed, default window": batched(sl.Packed(24, 2, max_segments=4), window=None),
        "Packed, cut": batched(sl.Packed(10, 4, too_long="truncate")),
        "Packed, dropped": batched(sl.Packed(10, 4, by=("ids", "tags"), too_long="drop"), **two),
        "Concat": batched(sl.Concat(16, 3)),
        "Concat in order": batched(sl.Concat(16, 3), shuffle=False),
        "Concat, default window": batched(sl.Concat(16, 3, max_segments=16), window=None),
        "Concat, overlap": batched(sl.Concat(8, 6, overlap=2)),
        "CausalLM": batched(sl.Concat(16, 3), batch_transform=sl.CausalLM()),
        "CausalLM, flat": batched(sl.Packed(24, 2), batch_transform=sl.CausalLM(flatten=True)),
        "CausalLM, rows": batched(8, batch_transform=sl.CausalLM("ids", loss_mask=False)),
        "random transform": batched(sl.Buckets(8, 2), transform=earlier.jitter),
        "random transform, Concat": batched(sl.Concat(16, 3), transform=earlier.jitter),
        "random transform, new field": batched(sl.Budget(64), fields=made, transform=with_labels),
        "random batch transform": batched(8, batch_transform=with_noise),
        "rank repeats": batched(8, ranks=sl.Ranks(2, 3), transform=earlier.jitter),
        "rank drops": batched(sl.Budget(32), ranks=sl.Ranks(1, 3, "drop")),
        "rank uneven": batched(sl.Buckets(4, 2), ranks=sl.Ranks(2, 3, "uneven")),
        "rank, Concat": batched(sl.Concat(8, 3), ranks=sl.Ranks(0, 2)),
        "3 ranks to 2": batched(8, ranks=sl.Ranks(1, 2), transform=earlier.jitter),
        "3 ranks to 1": batched(sl.Budget(32), ranks=sl.Ranks(0, 1, "drop")),
        "2 ranks to 3": batched(sl.Concat(8, 3), ranks=sl.Ranks(2, 3)),
    }


def _steps(folder, load):
    shards, budget, concat = f"{folder}/shards", sl.Budget(24), sl.Concat(8, 2)

    def steps(source, recipe, ranks=(1, 2), total=None, lanes=1, balance=True, **options):
        settings = sl.Steps(4, total=total, lanes=lanes, balance=balance)
        options = {"fields": ["ids", "label"], "window": 48, **options}
        return load(source, recipe, steps=settings, ranks=sl.Ranks(*ranks), **options)

    def by_tokens(*weights):
        return _mix(folder, *weights, unit="tokens")

    schedule = _mix(folder, {0: 3, 9: 1}, {0: 1, 4: 2, 12: 0}, {6: 1})
    return {
        "Steps": steps(shards, budget),
        "Steps, one rank": steps(shards, sl.Buckets(4, 3), (0, 1), window=None),
        "Steps, dropped": steps(shards, 3, (0, 2, "drop"), balance=False),
        "Steps, lanes": steps(shards, budget, lanes=2),
        "Steps, mix": steps(by_tokens(1, 1), concat),
        "Steps, total": steps(shards, budget, total=24, transform=earlier.jitter),
        "Steps, total, Rows": steps(shards, 3, total=20),
        "Steps, total, in order": steps(shards, 3, total=12, shuffle=False),
        "Steps, total, unbalanced": steps(shards, sl.Buckets(4, 2), total=16, balance=False),
        "Steps, total, lanes": steps(_mix(folder, 2, 1), budget, (0, 1), 12, lanes=2),
        "Steps, total, Packed": steps(by_tokens(1, 2), sl.Packed(12, 2), total=16, window=None),
        "Steps, total, Concat": steps(by_tokens(2, 1), concat, total=20, lanes=2),
        "Steps, total, Weighted": steps(sl.Weighted(shards, "score"), 4, total=16),
        "Steps, schedule": steps(schedule, budget, total=16),
        "Steps, schedule, Rows": steps(schedule, 3, total=16, lanes=2),
        "Steps, schedule, Concat": steps(by_tokens({0: 1, 5: 3}, 2), concat, total=16),
        "Steps on 4 ranks": steps(shards, budget, (3, 4)),
        "Steps, total, on 1 rank": steps(shards, budget, (0, 1), 24, transform=earlier.jitter),
        "Steps, other weights": steps(_mix(folder, 1, 4), budget, total=20, lanes=2),
        "Steps, new source": steps(by_tokens(0, 1, 2), concat, (0, 1), 24, lanes=2),
        "Steps, changed twice": steps(_mix(folder, 1, {0: 1, 20: 0}, 1), budget, total=24, lanes=2),
    }


#: Loaders that begin at a recorded checkpoint of another, and whether it needs `allow_changes`.
RESUMED = {
    "3 ranks to 2": ("rank repeats", "midway", False),
    "3 ranks to 1": ("rank drops", "midway", False),
    "2 ranks to 3": ("rank, Concat", "midway", False),
    "Steps on 4 ranks": ("Steps", "between steps", False),
    "Steps, total, on 1 rank": ("Steps, total", "between steps", False),
    "Steps, other weights": ("Steps, total, lanes", "between steps", True),
    "Steps, new source": ("Steps, total, Concat", "between steps", True),
    "Steps, changed twice": ("Steps, other weights", "between steps", True),
}


def _full_form(folder, workers):
    def full(sampler, recipe, **options):
        options = {"num_dataset_workers": int(workers != 0), **options}
        options["batchify_fn"] = batchify.Tuple(batchify.Pad(-1), batchify.Stack())
        options["batch_sampler_params"] = {"shuffle": True}
        return lambda: sl.DatasetLoader(f"{folder}/files/*.npz", sampler, None, recipe, **options)

    shared = earlier.loaders(folder, workers)
    return {
        **{n: shared[n] for n in ("full", "full with functions", "foreign sampler", "gluon")},
        "full on ranks": full("random", sl.Budget(16), ranks=sl.Ranks(1, 2), seed=3),
    }


def _with_extras(folder, load):
    def frame():
        import pandas

        return pandas.DataFrame(columns())

    def hugging_face():
        import datasets

        return datasets.Dataset.from_dict(columns()).select([n * 7 % 60 for n in range(50)])

    def images(source, stored, **options):
        image = sl.Image(stored, size=2, **{"crop": "random", "flip": True, **options})
        return load(source, 3, fields={"image": image}, window=8, on_error="skip")

    def sounds(recipe, **options):
        fields = {"sound": sl.Audio("data", **options), "path": "path"}
        return load(lambda: sl.Files(f"{folder}/sounds"), recipe, fields=fields, window=8)

    def tensors(**options):
        options = {"fields": ["ids", "label", "text"], "output": "torch", **options}
        return load(f"{folder}/shards", sl.Buckets(8, 2), **options)

    def photos():
        return sl.Files(f"{folder}/photos")

    crops = {"image": sl.Image("jpg", size=2, crop="random", flip=True)}
    steps = {"steps": sl.Steps(4, total=6), "ranks": sl.Ranks(1, 2)}
    return {
        "DataFrame": load(frame, sl.Buckets(6, 2)),
        "Hugging Face dataset": load(hugging_face, sl.Budget(48)),
        "Image, random crops": images(photos, "data"),
        "Image, flips": images(photos, "data", crop="center", channels_first=False),
        "Image, JPEG in a tar": images(f"{folder}/photos.tar", "jpg"),
        "Image, repeated": load(f"{folder}/photos.tar", 2, fields=crops, ranks=sl.Ranks(1, 2)),
        "Steps, total, Image": load(f"{folder}/photos.tar", 2, fields=crops, **steps),
        "Audio": sounds(sl.Buckets(3, 2)),
        "Audio, resampled": sounds(sl.Budget(1200), rate=4000, max_seconds=0.1),
        "torch": tensors(),
        "torch on a device": tensors(device="cpu"),
        "torch, pinned": tensors(device="cpu", pin_memory=True),
        "torch, random transform": tensors(transform=with_torch_noise),
    }


def loaders(folder, workers=0):
    """A function that makes each loader."""
    load = _loading(workers)
    made = _sources(folder, load) | _recipes(folder, load) | _steps(folder, load)
    return made | _full_form(folder, workers) | _with_extras(folder, load)


#: The pickles of these would hold objects of other libraries, which may not open in later versions.
NOT_PICKLED = ["DataFrame", "Hugging Face dataset"]


def needs_extras(name):
    return name in NOT_PICKLED or any(word in name for word in ("Image", "Audio", "torch"))


def stages():
    def converted(**options):
        rows = pipes.iterable(range(20)).shuffle(4).map(earlier.as_row)
        return rows.batch(2).convert("torch", **options)

    return {
        **earlier.stages(),
        "convert to torch": lambda: converted(),
        "convert to torch on a device": lambda: converted(device="cpu"),
        "convert to torch, prefetched": lambda: converted(device="cpu").prefetch(2),
    }


def all_pipes(folder):
    """A function that makes each pipe."""
    made = loaders(folder)

    def over(name, change=lambda pipe: pipe):
        return lambda: change(made[name]().pipe)

    return {
        **{name: p if "torch" in name else lambda p=p: p for name, p in stages().items()},
        "loader": over("Buckets"),
        "loader, repeated": over("Mix by tokens", lambda pipe: pipe.repeat(2)),
        "loader in a chain": over("rank repeats", lambda pipe: pipe.repeat(2).shuffle(3)),
        "loader, prefetched": over("dict", lambda pipe: pipe.prefetch(2)),
        "loader with steps": over("Steps, schedule"),
        "loader's split": over("Budget", lambda pipe: pipe.split(2)[1]),
        "loader's split, Concat": over("Concat", lambda pipe: pipe.repeat(2).split(3)[0]),
        "full loader": over("full"),
        "full loader's split": over("full with functions", lambda pipe: pipe.split(2)[0]),
        "torch loader": over("torch"),
        "torch loader on a device": over("torch on a device"),
        "loader to torch": over("Packed", lambda pipe: pipe.convert("torch", device="cpu")),
    }


def served(folder):
    """The datasets of the service."""
    made = loaders(folder)
    names = {"loader": "Mix by tokens", "full": "full", "tar": "tar indexed", "memory": "dict"}
    numbers = pipes.iterable(np.arange(90).reshape(45, 2)).batch(5).map(earlier.double)
    return {"pipe": numbers} | {key: made[name]().pipe for key, name in names.items()}


def _loaded(source, batches=8, **options):
    with sl.load(source, batches, workers=0, **{"ranks": None, **options}) as loader:
        return list(loader)


def _stats(folder):
    mix = _mix(folder, 1, 2)
    with sl.load(mix, sl.Buckets(8, 2), fields=["ids"], workers=0, ranks=None) as loader:
        list(loader)
        return loader.stats()


def _counts(stats):
    sources = {name: (s.rows, s.tokens, s.passes) for name, s in stats.sources.items()}
    return [stats.batches, stats.rows, stats.padding_share, stats.executor, sources]


def values(folder):
    """Smaller things that pickle, each with a function that gives elements from it.

    No loader here shuffles, since its order would not come from the pickle.
    """
    shards, table = f"{folder}/shards", columns()
    parts = sl.split(shards, {"train": 0.7, "val": 0.3}, seed=1, group="user")
    sources = {
        "Documents": sl.Documents(f"{folder}/tokens.bin", 0, dtype="uint16"),
        "Files": sl.Files(f"{folder}/texts", label="folder"),
        "Files, listed": sl.Files(f"{folder}/texts/*/*.txt", label="folder"),
        "Items": sl.Items(Pairs(), size=np.arange(50)),
        "Select": sl.Select(table, is_good),
        "split": parts["val"],
        "Weighted": sl.Weighted(shards, "score", rows=30),
    }
    assert sources["Files, listed"].classes == ["a", "b", "c"]
    recipes = {
        "Concat": sl.Concat(16, 2, overlap=1, max_segments=16),
        "Packed with max_segments": sl.Packed(16, 2, max_segments=3),
        "Budget by function": sl.Budget(64, by=length_and_two),
        "Buckets by number": sl.Buckets(8, 2, by="score"),
    }
    fields = {
        "Field, flat": sl.Field("ids", flat=True),
        "Field, left": sl.Field("ids", pad_side="left"),
        "Field, columns": sl.Field(["label", "score"], dtype="float32"),
        "Field, classes": sl.Field("kind", classes=["b", "a"], fill=2),
    }
    ids, steps = {"fields": ["ids"]}, sl.Steps(4, total=6, lanes=2, balance=False)

    def decoded(name):
        def use(field):
            source = sl.Select(sl.Files(f"{folder}/{name}"), slice(0, 4))
            return [batch["x"].shape for batch in _loaded(source, 2, fields={"x": field})]

        return use

    return {
        **earlier.values(folder),
        **{name: (value, _loaded) for name, value in sources.items()},
        **{n: (value, lambda r: _loaded(shards, r, **ids)) for n, value in recipes.items()},
        **{n: (value, lambda f: _loaded(shards, fields={"x": f})) for n, value in fields.items()},
        "Mix with a schedule": (
            _mix(folder, {0: 1, 3: 4}, 2, unit="tokens"),
            lambda mix: _loaded(mix, sl.Budget(32), steps=steps, index=True, **ids),
        ),
        "Steps": (steps, lambda steps: _loaded(shards, 4, steps=steps, **ids)),
        "CausalLM": (
            sl.CausalLM("ids", flatten=True),
            lambda fn: _loaded(shards, sl.Packed(16, 2), batch_transform=fn, **ids),
        ),
        "stats": (_stats(folder), _counts),
        "Image": (sl.Image("data", size=(2, 3), channels_first=False), decoded("photos")),
        "Audio": (sl.Audio("data", rate=4000, max_seconds=0.1), decoded("sounds")),
    }


def samplers():
    """Those whose order is random, each fresh."""
    lengths = [n * 7 % 11 + 1 for n in range(30)]
    made = [
        sl.RandomSampler(9, seed=1),
        sl.DistributedRandomSampler(20, 2, 1, seed=1),
        sl.SortedBucketSampler(lengths, 4, shuffle=True, seed=1),
        sl.FixedBucketSampler(lengths, 4, 3, shuffle=True, seed=1),
        sl.BoundedBudgetSampler(lengths, 30, shuffle=True, seed=1),
        sl.SplitSampler(12, 2, 1, seed=1),
    ]
    return {type(sampler).__name__: sampler for sampler in made}


def prepared_like(folder, out):
    """The rows that `prepare` writes with the settings of the prepared folder."""
    sl.prepare(f"{folder}/answers.csv", out, like=f"{folder}/prepared", progress=False)
    return digests(_loaded(out))
