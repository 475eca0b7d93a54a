"""HDF5, Zarr and safetensors, as their libraries write them."""

import json
import os
import pickle
import shutil
import sys
import threading
import time
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import numpy as np
import pytest

import shardloader as sl
from shardloader.cli import main
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe, read
from shardloader.memory.mapping import file_origin

pytestmark = pytest.mark.extras

ROWS = 6000
Y = np.arange(1, ROWS + 1)
X = (Y[:, None, None] * 100 + np.arange(30).reshape(6, 5)).astype("float32")


def hdf5(path, arrays, **options):
    import h5py

    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)


def zarr_store(path, arrays, version=3, rows=None, shard_rows=None, **options):
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=version)
    for name, values in arrays.items():
        for key, count in {"chunks": rows, "shards": shard_rows}.items():
            options |= {key: (count, *[4] * (values.ndim - 1))} if count else {}
        group.create_array(name, data=values, **options)


def safetensors(path, arrays):
    from safetensors.numpy import save_file

    save_file({name.replace("/", "."): values for name, values in arrays.items()}, path)


WRITERS = {
    "plain.h5": hdf5,
    "gzip.h5": partial(hdf5, compression="gzip"),
    "raw.h5": partial(hdf5, chunks=True),
    "plain.safetensors": safetensors,
    "v2.zarr": partial(zarr_store, version=2),
    "v3.zarr": zarr_store,
    "chunked.zarr": partial(zarr_store, rows=700),
    "sharded.zarr": partial(zarr_store, rows=500, shard_rows=2000),
    "raw2.zarr": partial(zarr_store, version=2, rows=700, compressors=None),
    "raw3.zarr": partial(zarr_store, rows=700, compressors=None),
}
MAPPED = {"plain.h5", "raw.h5", "plain.safetensors", "raw2.zarr", "raw3.zarr"}


def written(folder, kind, arrays=None):
    WRITERS[kind](str(folder / kind), arrays or {"in/x": X, "y": Y})
    return str(folder / kind)


def loaded(source, batches=500, **options):
    with sl.load(source, batches, **options) as loader:
        return joined(loader)


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def assert_every_row(rows, x="in.x"):
    assert sorted(rows["y"]) == Y.tolist()
    assert np.array_equal(rows[x], X[rows["y"] - 1])


@pytest.mark.parametrize("kind", WRITERS)
def test_rows_come_in_order_or_shuffled(tmp_path, kind):
    path = written(tmp_path, kind)
    rows = loaded(tmp_path, workers=0)
    assert rows.keys() == {"in.x", "y"}
    assert np.array_equal(rows["y"], Y) and np.array_equal(rows["in.x"], X)
    assert describe(path, ReadOptions()).sliceable == (kind in MAPPED)
    rows = loaded(path, shuffle=True, seed=1, window=2000)
    assert_every_row(rows)
    if kind in MAPPED:
        assert len(set(rows["y"][:500] // 300)) >= 20


@pytest.mark.parametrize("kind", ["plain.h5", "plain.safetensors"])
def test_contiguous_arrays_are_mapped_and_shuffled_as_an_npz_is(tmp_path, kind):
    path = written(tmp_path, kind, {"x": X, "y": Y})
    assert file_origin(read(path, 0, ROWS, ReadOptions())["x"].array)[0].path == path
    np.savez(tmp_path / "same.npz", x=X, y=Y)
    ours, same = (
        loaded(p, shuffle=True, seed=1, window=900) for p in (path, tmp_path / "same.npz")
    )
    assert np.array_equal(ours["x"], same["x"])


@pytest.mark.parametrize("kind", ["raw.h5", "raw3.zarr", "plain.h5"])
def test_small_pieces_are_copied_where_a_whole_store_would_not_fit(tmp_path, kind):
    path = written(tmp_path, kind, {"in/x": X.astype(">f4" if "plain" in kind else "f4"), "y": Y})
    assert_every_row(loaded(path, shuffle=True, window=1000, memory_budget=400_000))


def test_all_kinds_resume_on_ranks_with_worker_processes(tmp_path):
    kinds = ["plain.h5", "gzip.h5", "raw.h5", "plain.safetensors", "chunked.zarr", "raw2.zarr"]
    for kind, rows in zip(kinds, np.split(Y - 1, len(kinds)), strict=True):
        written(tmp_path, kind, {"in/x": X[rows], "y": Y[rows]})
    source = [tmp_path / kind for kind in kinds]
    make = partial(sl.load, source, 100, shuffle=True, seed=3, window=2000)
    batches = []
    for rank, workers in enumerate(["auto", (1, 1)]):
        with make(ranks=sl.Ranks(rank, 2), workers=0) as loader:
            batches += islice(loader, 7)
            state, copy = loader.state_dict(), pickle.loads(pickle.dumps(loader))
        with copy, make(ranks=sl.Ranks(rank, 2), workers=workers) as loader:
            loader.load_state_dict(state)
            batches += (rest := list(loader))
            assert np.array_equal(joined(rest)["y"], joined(copy)["y"])
    assert_every_row(joined(batches))


def test_each_chunk_is_decoded_once_though_the_arrays_chunks_differ(tmp_path, monkeypatch):
    import zarr

    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("x", data=X, chunks=(300, 6, 5))
    group.create_array("y", data=Y, chunks=(2500,))
    reads, get = Counter(), zarr.storage.LocalStore.get

    def counted(store, key, *arguments, **keywords):
        reads[key] += 1
        return get(store, key, *arguments, **keywords)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted)
    assert_every_row(loaded(tmp_path, 100, shuffle=True, window=2400), "x")
    assert len(reads) == 20 + 3 and set(reads.values()) == {1}


def test_the_types_of_hdf5(tmp_path):
    import h5py

    records = np.array([(1, [2, 3]), (4, [5, 6])], [("id", "i4"), ("at", "f8", (2,))])
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.update(text=["é", ""], bytes=[b"\xff", b"b"], fixed=np.array([b"a", b"bc"]))
        file.update(flag=[True, False], big=np.array([1, 2], ">i4"), table=records, scalar=7)
        file.update(alias=h5py.SoftLink("/flag"), again=file)
        file.update({"pair/values": [7, 8, 9], "pair/offsets": [0, 1, 3]})
        file.create_dataset("ids", (2,), h5py.vlen_dtype("i2"))[:] = [[1, 2, 3], [4]]
        file.create_dataset("enum", data=[1, 0], dtype=h5py.enum_dtype({"a": 0, "b": 1}, "u1"))
        file.create_dataset("cell", (2,), np.dtype(("f4", (2,))))[:] = np.eye(2)
        file.create_dataset("wide", data=np.ones((2, 40_000), "u1"), chunks=(1, 999))
    (batch,) = sl.load(tmp_path / "a.mat", 2, workers=0)
    assert batch.pop("wide").all()
    assert {name: getattr(own, "tolist", own.copy)() for name, own in batch.items()} == {
        "text": ["é", ""],
        "bytes": [b"\xff", b"b"],
        "fixed": [b"a", b"bc"],
        "big": [1, 2],
        "flag": [True, False],
        "alias": [True, False],
        "enum": [1, 0],
        "table.id": [1, 4],
        "table.at": [[2, 3], [5, 6]],
        "cell": [[1, 0], [0, 1]],
        "ids": [[1, 2, 3], [4, 0, 0]],
        "ids_length": [3, 1],
        "pair": [[7, 0], [8, 9]],
        "pair_length": [1, 2],
    }


@pytest.mark.parametrize("options", [{}, {"compression": "lzf"}])
def test_rows_of_varying_length_are_bucketed(tmp_path, options):
    import h5py

    rows = np.array([np.full(n % 9 + 1, n) for n in range(3000)], object)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("ids", data=rows, dtype=h5py.vlen_dtype("i8"), **options)
    with sl.load(tmp_path, sl.Buckets(50), shuffle=True, window=3000) as loader:
        found = [
            (row[0], n) for b in loader for row, n in zip(b["ids"], b["ids_length"], strict=True)
        ]
    assert sorted(found) == [(n, n % 9 + 1) for n in range(3000)]


def test_the_filters_of_hdf5plugin_are_loaded_when_needed(tmp_path, script):
    import hdf5plugin

    hdf5(tmp_path / "a.h5", {"y": Y}, **hdf5plugin.Zstd())
    program = script("import shardloader as sl; print(next(iter(sl.load('a.h5', 2)))['y'])")
    assert program.communicate()[0] == "[1 2]\n"


@pytest.mark.parametrize("version", [2, 3])
def test_the_types_of_zarr_and_a_lone_array_without_a_suffix(tmp_path, version):
    import zarr

    group = zarr.open_group(tmp_path / "a", mode="w", zarr_format=version)
    group.create_array("text", shape=(2,), dtype=str)[:] = ["é", "b"]
    group["time"] = times = np.array([1, 2], "M8[s]")
    group.create_array("big", data=np.array([1, 2], ">i4"), compressors=None)
    for source in (tmp_path / "a", tmp_path / "a*", group):
        (batch,) = sl.load(source, 2, workers=0)
        assert batch["text"] == ["é", "b"] and batch["big"].tolist() == [1, 2]
        assert np.array_equal(batch["time"], times)
    assert loaded(tmp_path / "a/big")["data"].tolist() == [1, 2]


def test_the_types_of_safetensors(tmp_path):
    import ml_dtypes

    dtypes = ["?", "u1", "i2", "f2", "u4", "f8", ml_dtypes.bfloat16]
    arrays = {np.dtype(dtype).name: np.arange(6).reshape(3, 2).astype(dtype) for dtype in dtypes}
    others = {
        "a8": np.ones(3, ml_dtypes.float8_e4m3fn),
        "none": np.ones((0, 2)),
        "one": np.ones(()),
    }
    path = written(tmp_path, "plain.safetensors", arrays | others)
    for name, values in loaded(path, fields=list(arrays)).items():
        assert values.dtype == arrays[name].dtype and np.array_equal(values, arrays[name])
    with pytest.raises(sl.DataError, match="'a8' is F8_E4M3, which NumPy cannot hold"):
        loaded(path)


def test_paired_stores_follow_the_chunks_of_the_larger(tmp_path):
    import zarr

    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(500, 6, 5))
    zarr.save(tmp_path / "y.zarr", Y)
    with pytest.raises(sl.ConfigError, match="named like fields"):
        sl.load(tmp_path, 10)
    rows = loaded(
        {name: tmp_path / f"{name}.zarr" for name in "xy"}, shuffle=True, seed=1, window=3000
    )
    assert_every_row(rows, "x")
    assert len(set(rows["y"][:3000] // 1500)) > 1 and not np.array_equal(
        sorted(rows["y"][:3000]), Y[:3000]
    )


def test_stores_beside_other_shards(tmp_path):
    np.save(tmp_path / "a.npy", Y)
    safetensors(str(tmp_path / "model.safetensors"), {"weight": X})
    assert np.array_equal(loaded(tmp_path)["data"], Y)
    written(tmp_path, "v3.zarr")
    with pytest.raises(sl.ConfigError, match=r"would pass over 'v3\.zarr'"):
        sl.load(tmp_path, 10)


def test_links_to_other_files_are_not_followed(tmp_path):
    import h5py

    other = written(tmp_path, "plain.h5")
    Y.tofile(tmp_path / "raw")
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file.update(y=Y, link=h5py.ExternalLink(other, "/y"), through=h5py.SoftLink("/link"))
        file.create_dataset("outside", Y.shape, Y.dtype, external=[(tmp_path / "raw", 0, Y.nbytes)])
        layout = h5py.VirtualLayout(Y.shape, Y.dtype)
        layout[:] = h5py.VirtualSource(other, "y", Y.shape)
        file.create_virtual_dataset("virtual", layout)
        with pytest.raises(sl.DataError, match="such links are not followed"):
            sl.load(file, 10)
    for name in ("link", "through", "outside", "virtual"):
        with pytest.raises(sl.DataError, match=f"'{name}' lies in another file"):
            loaded(tmp_path / "links.h5", fields=["y", name], on_error="skip")
    assert np.array_equal(loaded(tmp_path / "links.h5", fields=["y"])["y"], Y)


def test_a_group_has_every_name_that_links_give_it(tmp_path):
    import h5py

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/y"] = Y
        links = {"soft": "/g", "chain": "soft/y", "g/up": "/", "loop": "loop", "lost": "g/y/no"}
        file.update({name: h5py.SoftLink(path) for name, path in links.items()}, alias=file["g"])
    found = loaded(tmp_path / "a.h5")
    assert sorted(found) == ["alias.y", "chain", "g.y", "soft.y"]
    assert all(np.array_equal(values, Y) for values in found.values())


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["compressor", "filters", "codecs", "shard"])
def test_no_codec_unpickles(tmp_path, place):
    old = place in ("compressor", "filters")
    kind = "raw2.zarr" if old else "sharded.zarr" if place == "shard" else "raw3.zarr"
    store = tmp_path / kind
    written(tmp_path, kind)
    file = store / "y" / (".zarray" if old else "zarr.json")
    metadata = json.loads(file.read_text())
    if old:
        metadata[place] = {"id": "pickle"} if place == "compressor" else [{"id": "pickle"}]
    else:
        owner = metadata["codecs"][0]["configuration"] if place == "shard" else metadata
        owner["codecs"].append({"name": "numcodecs.pickle", "configuration": {}})
    file.write_text(json.dumps(metadata))
    (store / "y" / ("0" if old else "c/0")).write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    with pytest.raises(sl.DataError, match="'y' has the codec 'pickle'"):
        loaded(store, allow_pickle=True)
    assert np.array_equal(loaded(store, fields=["in.x"])["in.x"], X)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["chunked.zarr", "sharded.zarr", "raw2.zarr"])
def test_a_zarr_chunk_that_is_not_stored_has_the_fill_value_unless_it_was_lost(tmp_path, kind):
    import zarr

    sparse = np.where(Y > 2100, Y, 0)
    path = written(tmp_path, kind, {"y": sparse})
    for source in (path, zarr.open(path)):
        assert np.array_equal(loaded(source)["y"], sparse)

    main(["index", str(tmp_path)])
    assert np.array_equal(loaded(path)["y"], sparse)
    max((tmp_path / kind / "y").rglob("[0-9]")).unlink()
    with pytest.raises(sl.DataError, match=r"the store has [\d,]+ bytes where"):
        loaded(path)


@pytest.mark.parametrize("options", [{}, {"chunks": (500,)}, {"chunks": (500,), "shuffle": True}])
def test_hdf5_rows_that_were_never_written_need_a_fill(tmp_path, options):
    import h5py

    expected = np.where(1000 * bool(options) >= Y, Y, -1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("y", (ROWS,), "i8", fillvalue=-1, **options)
        if options:
            dataset[:1000] = Y[:1000]
    with pytest.raises(sl.DataError, match=r"'y' lacks .* sl\.Field\(fill=-1\)"):
        loaded(tmp_path)
    assert np.array_equal(loaded(tmp_path, fields={"y": sl.Field(fill=-1)})["y"], expected)


@pytest.mark.parametrize("codec", ["zstd", "blosc", None])
def test_a_zarr_chunk_that_is_cut_short_costs_its_block(tmp_path, codec):
    values = np.random.default_rng(0).integers(0, 1 << 62, ROWS)
    compressor = codec and {"id": codec}
    zarr_store(tmp_path / "a.zarr", {"y": values}, 2, rows=1500, compressors=compressor)
    chunk = tmp_path / "a.zarr/y/1"
    os.truncate(chunk, chunk.stat().st_size - 16)
    with pytest.raises(sl.DataError, match=r"a\.zarr: .*(damaged|cut short|of 12,000 bytes)"):
        loaded(tmp_path)
    if codec:
        rest = loaded(tmp_path, on_error="skip", window=1500)["y"]
        assert np.array_equal(rest, np.delete(values, slice(1500, 3000)))


@pytest.mark.parametrize("kind", ["plain.h5", "gzip.h5", "plain.safetensors"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kind):
    path = written(tmp_path, kind)
    os.truncate(path, os.path.getsize(path) - 8)
    with pytest.raises(sl.DataError, match=f"{kind}: .*cut short"):
        loaded(path)


def test_a_damaged_hdf5_chunk_is_an_error(tmp_path):
    import h5py

    path = written(tmp_path, "gzip.h5")
    with h5py.File(path) as file:
        offset = file["y"].id.get_chunk_info(1).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset + 100)
        file.write(b"damage")
    with pytest.raises(sl.DataError, match="field 'y' is damaged in rows"):
        loaded(path)


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("change", ["write", "remove", "swap"])
@pytest.mark.parametrize("kind", ["chunked.zarr", "raw2.zarr"])
def test_a_zarr_store_that_changes_is_an_error(tmp_path, kind, change, opened):
    import zarr

    path = written(tmp_path, kind, {"y": Y})
    zarr_store(tmp_path / "older", {"y": -Y}, 2 if "2" in kind else 3, rows=700)
    options = {"fields": {"y": sl.Field(fill=0)}, "window": 700, "workers": 0, "cache": False}
    with sl.load(zarr.open(path) if opened else path, 700, **options) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(0.02)  # The times of files follow a clock that ticks every few milliseconds.
        if change == "swap":
            shutil.rmtree(path)
            os.rename(tmp_path / "older", path)
        else:
            zarr.open(path)["y"][5600:] = change == "write"
        with pytest.raises(sl.DataError, match="changed while in use"):
            joined([*batches, *loader])


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("kind", ["plain.h5", "raw.h5", "gzip.h5"])
def test_an_hdf5_file_that_changes_is_an_error(tmp_path, kind, opened):
    import h5py

    path = written(tmp_path, kind)
    os.utime(path, (0, 0))
    with (
        h5py.File(path) as own,
        sl.load(own if opened else path, 500, window=500, workers=0, cache=False) as loader,
    ):
        batches = iter(loader)
        next(batches)
        with open(path, "r+b") as file:
            file.seek(os.path.getsize(path) // 2)
            file.write(b"other values")
        with pytest.raises(sl.DataError, match="while in use"):
            joined([*batches, *loader])


@pytest.mark.parametrize("kind", ["plain.h5", "gzip.h5", "chunked.zarr"])
def test_open_groups_and_arrays_are_sources(tmp_path, kind):
    import h5py
    import zarr

    path = written(tmp_path, kind)
    group = zarr.open(path) if "zarr" in kind else h5py.File(path)
    make = partial(sl.load, batches=100, shuffle=True, seed=1, window=3000)
    with make(group) as loader:
        batches, state = list(islice(loader, 9)), loader.state_dict()
    with make(group, workers=(1, 1) if "gzip" in kind else "auto") as loader:
        loader.load_state_dict(state)
        assert_every_row(joined([*batches, *loader]))
    assert_every_row(loaded({"in": group["in"], "y": Y}))
    assert np.array_equal(loaded(group["y"])["data"], Y)


def test_an_open_zarr_array_need_not_be_in_a_folder():
    import zarr

    array = zarr.create_array({}, data=Y, chunks=(1000,))
    assert np.array_equal(loaded(array)["data"], Y)
    array[:1000] = 0
    assert np.array_equal(loaded(array)["data"], array[:])


def test_inspect_index_and_verify(tmp_path, capsys):
    for kind in ("gzip.h5", "plain.safetensors", "v2.zarr", "v3.zarr"):
        written(tmp_path, kind)
    make = partial(sl.load, tmp_path, 500, shuffle=True, seed=1, window=12_000)
    with make() as loader:
        before = joined(loader)["y"]
    assert not main(["inspect", str(tmp_path)])
    assert "24,000 rows in 4 shards" in (out := capsys.readouterr().out) and "float32[6, 5]" in out
    assert not main(["index", str(tmp_path)]) and not main(["verify", str(tmp_path)])
    with make() as loader:
        assert np.array_equal(joined(loader)["y"], before)
    chunk = tmp_path / "v2.zarr/y/0"
    chunk.write_bytes(chunk.read_bytes()[::-1])
    assert main(["verify", str(tmp_path)]) == 1
    assert "v2.zarr: does not match its checksum" in capsys.readouterr().out


def test_files_are_read_over_http_and_zarr_is_told_to_be_opened(tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            for kind in ("plain.h5", "gzip.h5", "raw.h5", "plain.safetensors"):
                written(tmp_path, kind)
                assert_every_row(loaded(f"{url}/{kind}"))
            written(tmp_path, "v3.zarr")
            with pytest.raises(sl.ConfigError, match=r"give zarr\.open\(url"):
                loaded(f"{url}/v3.zarr/")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("kind", "module"),
    [("raw.h5", "h5py"), ("v3.zarr", "zarr"), ("plain.safetensors", "safetensors")],
)
def test_a_missing_library_is_named(tmp_path, monkeypatch, kind, module):
    path = written(tmp_path, kind, {"unseen": Y})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sl.ConfigError, match=f'pip install "{module}>='):
        loaded(path, on_error="skip")


@pytest.mark.parametrize("kind", ["gzip.h5", "plain.safetensors", "v3.zarr"])
def test_prepare_converts_a_store(tmp_path, kind):
    (tmp_path / "in").mkdir()
    path = written(tmp_path / "in", kind)
    for number, source in enumerate([path, tmp_path / "in", f"{path[:-1]}*"]):
        sl.prepare(source, tmp_path / str(number), shuffle=True)
        assert_every_row(loaded(tmp_path / str(number)))
