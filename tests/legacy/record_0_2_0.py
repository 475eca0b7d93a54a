"""Records what release 0.2.0 gives and stores, into `released-0.2.0.zip.xz` beside this file.

It was run once. To record again, build commit 66e1460 in place, and use a Python that has NumPy
1.23 (whose pickles every later NumPy opens), torch, pandas, datasets, and the extras `image` and
`audio`:

    PYTHONPATH=../released python tests/legacy/record_0_2_0.py
"""

import gzip
import importlib
import io
import json
import lzma
import pickle
import shutil
import sqlite3
import struct
import sys
import tarfile
import tempfile
import zipfile
from contextlib import closing
from itertools import islice
from pathlib import Path

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from PIL import Image
from shardloader.service.reading import Remote

import shardloader as sl
from shardloader.cli import main as command
from shardloader.plan.position import Position
from shardloader.plan.ranks import Place
from shardloader.service import ShardingPolicy
from shardloader.service.actors.job_table import JobTable
from shardloader.service.actors.jobs import ServiceJob
from shardloader.service.actors.journal import Journal
from shardloader.service.actors.served import serve
from shardloader.service.messages import Dataset, Request
from shardloader.service.payloads import stored_payload
from shardloader.service.target import Target

HERE = Path(__file__).resolve().parent
rng = np.random.RandomState(0)


def ragged(rows, longest):
    return [rng.randint(1, 99, rng.randint(1, longest), np.int32) for _ in range(rows)]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def written(save, *args, **options):
    save(file := io.BytesIO(), *args, **options)
    return file.getvalue()


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def write_arrays(folder):
    with sl.ShardWriter(folder / "shards", ragged=["ids", "tags"], shard_rows=30) as writer:
        rows = np.arange(100)
        numbers = {"label": rows, "score": rows * 3 % 5, "user": rows // 4}
        text = {"text": [f"row {n} é" for n in rows], "kind": ["abc"[n % 3] for n in rows]}
        writer.write_batch({"ids": ragged(100, 13), "tags": ragged(100, 4), **numbers, **text})
    for n in range(20):
        write(folder / f"npy/s{n}.npy", written(np.save, np.arange(3 + n % 4) + 10 * n))
    for n in range(3):
        columns = {"x": rng.rand(20, 2).astype("f4"), "label": np.arange(20) + 20 * n}
        write(folder / f"compressed/{n}.npz", written(np.savez_compressed, **columns))
        write(folder / f"damaged/{n}.npy", written(np.save, np.arange(14) + 14 * n))
        with sl.ShardWriter(folder / "draft", ragged=["ids"]) as writer:
            writer.write_batch({"ids": ragged(14, 9), "label": np.arange(14) + 14 * n})
        write(folder / f"files/{n}.npz", (folder / "draft/shard-00000.npz").read_bytes())
        shutil.rmtree(folder / "draft")
    write(folder / "damaged/1.npy", b"\x93NUMPY")
    np.save(folder / "long.npy", np.zeros(1_150_000, np.uint8))


def write_tables(folder):
    def table(first, rows):
        return pa.table({"ids": ragged(rows, 13), "label": range(first, first + rows)})

    pq.write_table(table(100, 50), folder / "rows.parquet", 12)
    (folder / "arrow").mkdir()
    for n, (new, compression) in enumerate([(pa.ipc.new_file, None), (pa.ipc.new_stream, "zstd")]):
        rows, options = table(200 + 30 * n, 30), pa.ipc.IpcWriteOptions(compression=compression)
        with new(str(folder / f"arrow/{n}.arrow"), rows.schema, options=options) as writer:
            writer.write_table(rows, 10)
        (folder / f"partitions/part={n}").mkdir(parents=True)
        pq.write_table(rows, folder / f"partitions/part={n}/rows.parquet", 10)


def write_tokens(folder):
    documents = ragged(60, 13)
    tokens = np.concatenate([[*document, 0] for document in documents]).astype("<u2")
    write(folder / "tokens.bin", tokens.tobytes())
    for n, part in enumerate(np.array_split(tokens, 2)):
        write(folder / f"documents/{n}.bin", part.tobytes())
    lengths = np.array([len(document) for document in documents], "<i4")
    starts = 4 * (np.cumsum(lengths, dtype="<i8") - lengths)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, 60, 61)
    write(folder / "megatron/web.bin", np.concatenate(documents).tobytes())
    write(folder / "megatron/web.idx", b"".join([header, lengths, starts, np.arange(61)]))


def write_files(folder):
    for n in range(3):
        members = {}
        for row, ids in enumerate(ragged(14, 9), 14 * n):
            members |= {f"{row}.cls": b"%d" % row, f"{row}.npy": written(np.save, ids)}
            members |= {f"{row}.json": b'{"n": %d}' % row, f"{row}.raw": bytes([row]) * 3}
        write(folder / f"tars/{n}.tar", tar_of(members))
        write(folder / f"tars/{n}.tar.gz", gzip.compress(tar_of(members), mtime=0))
        write(folder / f"indexed tars/{n}.tar", tar_of(members))
    for n in range(22):
        write(folder / f"texts/{'abc'[n % 3]}/{n}.txt", b"text %d" % n)


def write_media(folder):
    """Red rises from left to right and green from top to bottom, so pixels show their crop."""
    members = {}
    for n in range(14):
        y, x = np.mgrid[: 32 + n % 3 * 4, : 40 - n % 2 * 8]
        image = Image.fromarray(np.dstack([6 * x, 6 * y, 0 * x + 16 * n]).astype(np.uint8))
        write(folder / f"photos/{n:02}.png", written(image.save, "PNG"))
        members[f"{n}.jpg"] = written(image.save, "JPEG", quality=95, subsampling=0)
        sound = np.sin(np.arange(300 + n * 370 % 700) / (20 + n)) / 2
        kind = ["WAV", "FLAC"][n % 2]
        write(folder / f"sounds/{n}.{kind}", written(soundfile.write, sound, 8000, format=kind))
    write(folder / "photos/09.png", b"not an image")
    write(folder / "photos.tar", tar_of(members))


def write_indexes(folder):
    shutil.copytree(folder / "megatron", folder / "indexed megatron")
    shutil.copytree(folder / "texts", folder / "indexed texts")
    flags = {"documents": ["--eos", "0", "--dtype", "uint16"], "indexed texts": ["--files"]}
    for name in ("indexed tars", "indexed megatron", *flags):
        assert command(["index", str(folder / name), *flags.get(name, [])]) == 0


def write_prepared(folder):
    lines = [f"what is {n} {'and more ' * (n % 3)},it is {n % 7},{'xy'[n % 2]}" for n in range(40)]
    (folder / "answers.csv").write_text("\n".join(["question,answer,label", *lines]))
    options = {"prompt": "question", "completion": "answer", "eos": True, "classes": "label"}
    options |= {"split": {"train": 0.8, "val": 0.2}, "stratify": "label", "shard_size": 12}
    sl.prepare(folder / "answers.csv", folder / "prepared", progress=False, **options)


def record_loader(cases, name, make, origin, allow_changes, pickles):
    """Each point has a checkpoint, a pickle, and what the loader that saved them gave next."""
    points = {}

    def begun():
        loader = make()
        if origin:
            loader.load_state_dict(origin, allow_changes=allow_changes)
        return loader

    def save(point, loader, batches):
        if name not in cases.NOT_PICKLED:
            pickles[f"loaders/{name}/{point}"] = cloudpickle.dumps(loader)
        state = loader.state_dict()
        points[point] = {"state": state, "follows": cases.summary(batches) + cases.summary(loader)}

    with begun() as loader:
        save("start", loader, loader)
    if origin:
        points["start"] |= {"state": origin, "allow_changes": allow_changes}
    # Go past the first epoch where there is a second, and past the first window.
    passed = 0 if origin or "total" in name or "schedule" in name else 1
    with begun() as loader:
        count = [len(list(loader)) for _ in range(passed + 1)][-1]
    taken = {"midway": min(count // 2 | 1, count - 1)}
    if name.startswith("Steps"):
        taken["between steps"] = count // 8 * 4
    for point, count in taken.items():
        with begun() as loader:
            for _ in range(passed):
                list(loader)
            list(islice(batches := iter(loader), count))
            save(point, loader, batches)
    if name.startswith("Steps") and points["start"]["state"].get("total"):
        with begun() as loader:
            loader.seek(5)
            save("after seek", loader, loader)
    return points


def record_loaders(cases, folder, pickles):
    expected = {}
    for name, make in cases.loaders(folder).items():
        other, point, allow_changes = cases.RESUMED.get(name, (None, None, False))
        origin = other and expected[other][point]["state"]
        expected[name] = record_loader(cases, name, make, origin, allow_changes, pickles)
    return expected


def record_pipes(cases, folder, pickles):
    expected = {}
    for name, make in cases.all_pipes(folder).items():
        pickles[f"pipes/{name}/pipe"] = pickle.dumps(pipe := make())
        with cases.earlier.opened(pipe) as cursor:
            first = cases.digests(cursor, cases.TAKEN)
            pickles[f"pipes/{name}/cursor"] = cloudpickle.dumps(cursor)
            pickles[f"pipes/{name}/state"] = pickle.dumps(cursor.state_dict())
            expected[name] = first + cases.digests(cursor, cases.MOST - cases.TAKEN)
    return expected


def record_values(cases, folder, pickles):
    expected = {}
    for name, (value, use) in cases.values(folder).items():
        pickles[f"values/{name}"] = pickle.dumps(value)
        expected[name] = cases.digest(use(pickle.loads(pickles[f"values/{name}"])))
    return expected


def record_samplers(cases):
    expected = {}
    for name, sampler in cases.samplers().items():
        list(sampler)
        next(items := iter(sampler))
        expected[name] = {"state": sampler.state_dict()}
        expected[name]["follows"] = cases.digests([*items, *sampler])
    return expected


def record_service(cases, folder, pickles, path):
    """What the actors write when a reader has taken one element of each named job."""
    expected = {}
    with closing(Journal(path)) as journal:
        table = JobTable(journal, 0)
        for name, pipe in cases.served(folder).items():
            served = serve(stored_payload(pipe))
            about = served.describe(None)
            table.register(name, Dataset(about, stored_payload(served.pipe), []))
            request = Request(name, Position(), Place(0, 1, "repeat"))
            served.attend(request)
            data, settings = about.fingerprint.data, about.fingerprint.settings
            terms = f"{about.label} {data} {settings} as distributed_epoch"
            job = ServiceJob(name, name, 0, terms, served.plan(request))
            table.join(json.dumps([name, 0, 0]), job, name, 0)
            granted = table.claim(name, {}, range(2), 2, 0)
            table.claim(name, {0: granted[0]._replace(first=1)}, range(0), 2, 0)
            expected[name] = cases.digests(pipe)[1:]
            target = Target("127.0.0.1:1", "service")
            remote = Remote(ShardingPolicy.DYNAMIC, target, name, about, None, None, sl.Ranks())
            remote.built_at = "record_0_2_0.py:1"
            pickles[f"remote/{name}"] = pickle.dumps(remote)
    return expected


def main(scratch):
    assert (sl.__version__, np.__version__[:4]) == ("0.2.0", "1.23")
    folder = Path(f"{scratch}/".ljust(200, "_"))
    folder.mkdir()
    for writer in (write_arrays, write_tables, write_tokens, write_files, write_media):
        writer(folder)
    write_indexes(folder)
    write_prepared(folder)
    files = [path for path in folder.rglob("*") if path.is_file()]
    stored = {f"data/{path.relative_to(folder)}": path.read_bytes() for path in files}
    # A pipe remembers the file that built it, so those files go behind the placeholder too.
    for name in ("released_cases.py", "cases_0_2_0.py"):
        shutil.copy(HERE / name, folder)
    sys.path.insert(0, str(folder))
    cases = importlib.import_module("cases_0_2_0")

    def neutral(data):
        data = data.replace(bytes(folder), cases.earlier.PLACEHOLDER.encode())
        for path in (scratch, HERE, Path(sl.__file__).parent, sys.prefix, "site-packages"):
            assert str(path).encode() not in data, (path, data)
        return data

    pickles, journal = {}, Path(scratch, "dispatcher.sqlite")
    expected = {
        "loaders": record_loaders(cases, folder, pickles),
        "pipes": record_pipes(cases, folder, pickles),
        "values": record_values(cases, folder, pickles),
        "samplers": record_samplers(cases),
        "service": record_service(cases, folder, pickles, journal),
        "prepared": cases.prepared_like(folder, Path(scratch, "like")),
    }
    with closing(sqlite3.connect(journal, isolation_level=None)) as db:
        db.create_function("neutral", 1, neutral)
        db.executescript("UPDATE entries SET value = neutral(value); VACUUM")
    stored["work/dispatcher.sqlite"] = journal.read_bytes()
    stored |= {f"pickles/{name}": neutral(data) for name, data in pickles.items()}
    stored["expected.json"] = json.dumps(expected).encode()
    # The members are much alike, so they are compressed together and not one by one.
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in sorted(stored.items()):
            assert neutral(data) == data, name
            archive.writestr(zipfile.ZipInfo(name), data)
    (HERE / "released-0.2.0.zip.xz").write_bytes(lzma.compress(file.getvalue()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
