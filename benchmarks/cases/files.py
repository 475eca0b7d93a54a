"""Stored formats, many shards, and a file for each row."""

import io
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from safetensors import numpy as safetensors

import shardloader as sl
from benchmarks.cases.case import Case
from benchmarks.cases.data import (
    ROWS,
    dense,
    dense_shards,
    first_epoch,
    generator,
    lines,
    load,
    numpy_loop,
    shuffled,
)
from benchmarks.settings import scaled
from benchmarks.storage import kept, scratch

TINY_SHARDS, FILES = scaled(2_000, 20), scaled(2_000, 20)


def after_reading(read: Callable[[], dict]) -> Callable[[], Iterator[dict]]:
    return lambda: numpy_loop(read())


def joined(folder: Path) -> dict:
    shards = [dict(np.load(path)) for path in folder.glob("*.npz")]
    return {name: np.concatenate([shard[name] for shard in shards]) for name in "xy"}


@Case("a first epoch of 8 shards", "`np.load`", fresh=True)
def shards():
    folder = dense_shards()
    return first_epoch(folder, 256), after_reading(partial(joined, folder))


@Case("a first epoch of 2,000 tiny shards", "`np.load`", fresh=True)
def tiny_shards():
    folder = dense_shards(TINY_SHARDS, 16 * TINY_SHARDS)
    return first_epoch(folder, 256), after_reading(partial(joined, folder))


@Case("a first epoch of 500 compressed shards", "`np.load`", fresh=True)
def compressed_shards():
    folder = dense_shards(TINY_SHARDS // 4, 16 * TINY_SHARDS, np.savez_compressed)
    return first_epoch(folder, 256), after_reading(partial(joined, folder))


@Case("a first epoch of Parquet", "`read_table`", fresh=True)
def parquet():
    path, names = scratch() / "table.parquet", [f"c{n}" for n in range(16)]
    pq.write_table(pa.table(list(dense(ROWS, 16)["x"].T), names), path)
    ours = first_epoch(path, 256, fields={"x": sl.Field(names)})
    return ours, after_reading(lambda: {"x": np.column_stack(pq.read_table(path).columns)})


def whole(store) -> dict:
    return {name: store[name][:] for name in "xy"}


@Case("a first epoch of gzipped HDF5", "h5py", fresh=True)
def hdf5():
    path = scratch() / "store.h5"
    with h5py.File(path, "w") as store:
        for name, values in dense(ROWS // 4).items():
            store.create_dataset(name, data=values, compression="gzip")
    return first_epoch(path, 256), after_reading(lambda: whole(h5py.File(path)))


@Case("a first epoch of Zarr", "zarr", fresh=True)
def zarr_store():
    path = scratch() / "store.zarr"
    for name, values in dense().items():
        zarr.open_group(path)[name] = values
    return first_epoch(path, 256), after_reading(lambda: whole(zarr.open(path, mode="r")))


@Case("a first epoch of safetensors", "`load_file`", fresh=True)
def safetensors_file():
    safetensors.save_file(dense(), path := scratch() / "store.safetensors")
    return first_epoch(path, 256), after_reading(partial(safetensors.load_file, path))


@Case("a text column from Parquet", "`Table.take`")
def text():
    path = scratch() / "text.parquet"
    pq.write_table(pa.table({"text": lines(ROWS // 2), "y": dense(ROWS // 2)["y"]}), path)
    table = pq.read_table(path).combine_chunks()
    return load(path, 256), lambda: (
        table.take(rows).to_pydict() for rows in shuffled(len(table), 256)
    )


def arrays_in_files(name: str, count: int, shape: tuple[int, int]) -> tuple[Path, list[str]]:
    def build(folder: Path) -> None:
        for number in range(count):
            np.save(folder / f"{number}.npy", generator.random(shape, np.float32))

    folder = kept(f"{name}-{count}", build)
    return folder, list(map(str, folder.iterdir()))


@Case("`Files` as bytes", "`open`")
def file_bytes():
    def read(path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.read()

    folder, paths = arrays_in_files("utterances", FILES, (100, 80))
    return load(sl.Files(folder), 64, fields=["data"]), lambda: (
        {"data": [read(paths[row]) for row in rows]} for rows in shuffled(FILES, 64)
    )


@Case("a first epoch of a tar", "`tarfile`", fresh=True)
def tar():
    def read() -> dict:
        with tarfile.open(path) as archive:
            return {"bin": np.array([archive.extractfile(m).read() for m in archive], object)}

    with tarfile.open(path := scratch() / "samples.tar", "w") as archive:
        for number in range(FILES):
            member = tarfile.TarInfo(f"{number}.bin")
            member.size = 10_000
            archive.addfile(member, io.BytesIO(generator.bytes(member.size)))
    return first_epoch(path, 256, fields=["bin"]), lambda: (
        {"bin": batch["bin"].tolist()} for batch in numpy_loop(read())
    )


def only_x(batches: Iterable[dict]) -> Iterator[np.ndarray]:
    """Ours also gives the arrays' lengths."""
    return (batch["x"] for batch in batches)


@Case("`Array` of small files", "`np.load`", only_x)
def small_arrays():
    folder, paths = arrays_in_files("utterances", FILES, (100, 80))
    fields = {"x": sl.Array("data", size=100)}
    return load(sl.Files(folder), 64, fields=fields), lambda: (
        {"x": np.stack([np.load(paths[row]) for row in rows])} for rows in shuffled(FILES, 64)
    )


@Case("`Array` patches of large files", "files kept mapped", only_x)
def patches():
    folder, paths = arrays_in_files("scenes", scaled(8, 2), (1024, 1024))
    paths *= scaled(64, 2)
    scenes = [np.asarray(np.load(path, "r")) for path in paths]
    fields = {"x": sl.Array("path", root=folder, size=(256, 256))}
    table = pa.table({"path": [Path(path).name for path in paths]})
    return load(table, 32, fields=fields), lambda: (
        {"x": np.stack([scenes[row][384:640, 384:640] for row in rows])}
        for rows in shuffled(len(paths), 32)
    )
