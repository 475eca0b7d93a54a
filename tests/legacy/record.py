"""Records what release 0.1.0 gives and stores, into `released.zip` beside this file.

It was run once, and a later release gets an archive of its own. To record again, use
NumPy 1.23 (whose pickles every later NumPy opens) and MXNet:

    git worktree add ../released 5d5be10
    PYTHONPATH=../released .venvs/mxnet/bin/python tests/legacy/record.py
"""

import importlib
import json
import pickle
import shutil
import sqlite3
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from shardloader.loader.plan.position import Position
from shardloader.loader.plan.ranks import Place
from shardloader.service.actors.book import Book
from shardloader.service.parcels import parcel_of
from shardloader.service.reading import Remote

import shardloader as sl
from shardloader.service import ShardingPolicy
from shardloader.service.actors.jobs import Job
from shardloader.service.actors.journal import Journal
from shardloader.service.actors.served import serve
from shardloader.service.messages import Dataset, Request
from shardloader.service.target import Target

HERE = Path(__file__).resolve().parent


def write_data(folder):
    rng = np.random.RandomState(0)

    def ragged(rows, longest):
        return [rng.randint(1, 99, rng.randint(1, longest), np.int32) for _ in range(rows)]

    with sl.ShardWriter(folder / "shards", ragged=["ids", "tags"], shard_rows=30) as writer:
        columns = {"ids": ragged(100, 13), "tags": ragged(100, 4), "label": np.arange(100)}
        text = [f"row {n} é" for n in range(100)]
        writer.write_batch({**columns, "x": rng.rand(100, 3).astype("f4"), "text": text})
    table = {"ids": ragged(30, 13), "label": range(100, 130), "gap": [1, None, 3] * 10}
    pq.write_table(pa.table({**table, "text": text[:30]}), folder / "rows.parquet", 12)
    np.arange(300, dtype="<u2").tofile(folder / "tokens.bin")
    for name in ("files", "damaged"):
        (folder / name).mkdir()
    for n in range(3):
        np.save(folder / f"a-{n}.npy", rng.rand(7, 2))
        np.save(folder / f"b-{n}.npy", np.arange(7) + 7 * n)
        with sl.ShardWriter(folder / "draft", ragged=["ids"]) as writer:
            writer.write_batch({"ids": ragged(14, 9), "label": np.arange(14) + 14 * n})
        (folder / "draft" / "shard-00000.npz").rename(folder / "files" / f"{n}.npz")
        shutil.rmtree(folder / "draft")
        np.save(folder / "damaged" / f"{n}.npy", np.arange(10) + 10 * n)
    (folder / "damaged" / "1.npy").write_bytes(b"\x93NUMPY")


def record_loaders(cases, folder, pickles):
    expected = {}
    for name, make in cases.loaders(folder).items():
        with make() as loader:
            epochs = [cases.digests(loader), cases.digests(loader)]
        with make() as loader:
            pickles[f"loaders/{name}/fresh"] = cloudpickle.dumps(loader)
            list(loader)
            cases.digests(loader, cases.TAKEN)
            expected[name] = {"epochs": epochs, "checkpoint": loader.state_dict()}
            pickles[f"loaders/{name}/in epoch 1"] = cloudpickle.dumps(loader)
    return expected


def record_pipes(cases, folder, pickles):
    expected = {}
    over_loaders = {name: make() for name, make in cases.loader_pipes(folder).items()}
    for name, pipe in {**cases.stages(), **over_loaders}.items():
        pickles[f"pipes/{name}/pipe"] = pickle.dumps(pipe)
        with cases.opened(pipe) as cursor:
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


def record_service(cases, folder, pickles, path):
    """What the actors write when a reader has taken one element of each named job."""
    expected = {}
    with closing(Journal(path)) as journal:
        book = Book(journal, 0)
        for name, pipe in cases.served(folder).items():
            served = serve(parcel_of(pipe))
            about = served.describe(None)
            book.register(name, Dataset(about, parcel_of(served.pipe), []))
            request = Request(name, Position(), Place(0, 1, "repeat"))
            served.attend(request)
            data, settings = about.fingerprint.data, about.fingerprint.settings
            terms = f"{about.label} {data} {settings} as distributed_epoch"
            job = Job(name, name, 0, terms, served.plan(request))
            book.join(json.dumps([name, 0, 0]), job, name, 0)
            granted = book.claim(name, {}, range(2), 2, 0)
            book.claim(name, {0: granted[0]._replace(first=1)}, range(0), 2, 0)
            expected[name] = cases.digests(pipe)[1:]
            target = Target("127.0.0.1:1", "service")
            remote = Remote(ShardingPolicy.DYNAMIC, target, name, about, None, None, sl.Ranks())
            remote.built_at = "record.py:1"
            pickles[f"remote/{name}"] = pickle.dumps(remote)
    return expected


def main(scratch):
    folder = Path(f"{scratch}/".ljust(200, "_"))
    folder.mkdir()
    write_data(folder)
    stored = {f"data/{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*.*")}
    # A pipe remembers the file that built it, so that file goes behind the placeholder too.
    shutil.copy(HERE / "released_cases.py", folder)
    sys.path.insert(0, str(folder))
    cases = importlib.import_module("released_cases")

    def neutral(data):
        data = data.replace(bytes(folder), cases.PLACEHOLDER.encode())
        for path in (scratch, HERE, Path(sl.__file__).parent, sys.prefix):
            assert str(path).encode() not in data, (path, data)
        return data

    pickles, journal = {}, Path(scratch, "dispatcher.sqlite")
    expected = {
        "loaders": record_loaders(cases, folder, pickles),
        "pipes": record_pipes(cases, folder, pickles),
        "values": record_values(cases, folder, pickles),
        "service": record_service(cases, folder, pickles, journal),
    }
    with closing(sqlite3.connect(journal, isolation_level=None)) as db:
        db.create_function("neutral", 1, neutral)
        db.executescript("UPDATE entries SET value = neutral(value); VACUUM")
    stored["work/dispatcher.sqlite"] = journal.read_bytes()
    stored |= {f"pickles/{name}": neutral(data) for name, data in pickles.items()}
    stored["expected.json"] = neutral(json.dumps(expected, indent=1).encode())
    with zipfile.ZipFile(HERE / "released.zip", "w") as archive:
        for name, data in sorted(stored.items()):
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
