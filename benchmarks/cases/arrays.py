"""Dense rows through `load`."""

from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

import shardloader as sl
from benchmarks.cases.case import Case
from benchmarks.cases.data import (
    FEW_ROWS,
    ROWS,
    dense,
    first_epoch,
    generator,
    lines,
    load,
    numpy_loop,
    shuffled,
)


@Case("batches of 1", "NumPy")
def batch_1():
    return load(dense(FEW_ROWS), 1), partial(numpy_loop, dense(FEW_ROWS), 1)


@Case("batches of 100,000", "NumPy")
def batch_100000():
    return load(dense(2 * ROWS), 100_000), partial(numpy_loop, dense(2 * ROWS), 100_000)


@Case("2 million narrow rows", "NumPy")
def many_rows():
    return load(dense(10 * ROWS, 4), 256), partial(numpy_loop, dense(10 * ROWS, 4))


@Case("a new loader of 1,000 rows", "NumPy", fresh=True)
def small():
    return first_epoch(dense(1000), 32), partial(numpy_loop, dense(1000), 32)


@Case("unshuffled rows", "copied slices")
def unshuffled():
    data, starts = dense(), range(0, ROWS, 256)
    return sl.load(data, 256), lambda: (
        {name: column[start : start + 256].copy() for name, column in data.items()}
        for start in starts
    )


@Case("`workers=0`", "NumPy")
def inline():
    return load(dense(), 256, workers=0), partial(numpy_loop, dense())


@Case('`workers="processes"`', "NumPy")
def processes():
    return load(dense(), 256, workers="processes"), partial(numpy_loop, dense())


@Case("200 fields", "NumPy")
def fields():
    columns = {f"c{n}": column.copy() for n, column in enumerate(dense(ROWS // 4, 200)["x"].T)}
    return load(columns, 256), partial(numpy_loop, columns)


@Case("a DataFrame as a matrix", "NumPy")
def data_frame():
    frame = pd.DataFrame(dense()["x"]).add_prefix("c")
    matrix = {"x": np.ascontiguousarray(frame)}
    return load(frame, 256, fields={"x": sl.Field(list(frame))}), partial(numpy_loop, matrix)


@Case("`Field(classes=...)`", "NumPy")
def classes():
    names, labels = [f"class {n}" for n in range(10)], dense()["y"]
    table, field = pa.table({"y": np.take(names, labels)}), sl.Field(classes=names)
    return load(table, 256, fields={"y": field}), partial(numpy_loop, {"y": labels})


@Case("a text column in memory", "NumPy")
def text():
    texts = np.array(lines(ROWS // 2), object)
    return load(pa.table({"text": texts}), 256), lambda: (
        {"text": texts.take(rows).tolist()} for rows in shuffled(len(texts), 256)
    )


def scale(batch: dict) -> dict:
    return {"x": (batch["x"] - 0.5) * 2, "y": batch["y"]}


@Case("`batch_transform`", "NumPy")
def batch_transform():
    return load(dense(), 256, batch_transform=scale), lambda: map(scale, numpy_loop(dense()))


@Case("`transform`", "a loop over rows")
def transform():
    x, y = dense(2 * FEW_ROWS).values()

    def batch(rows: np.ndarray) -> dict:
        made = [scale({"x": x[row], "y": y[row]}) for row in rows.tolist()]
        return {name: np.array([row[name] for row in made]) for name in "xy"}

    return load({"x": x, "y": y}, 256, transform=scale), lambda: map(batch, shuffled(len(y), 256))


@Case("`Sliding`", "`sliding_window_view`")
def sliding():
    series = generator.random((ROWS // 4 + 120, 7), np.float32)
    spans = {"past": ("data", range(-96, 0)), "future": ("data", range(24))}
    past = sliding_window_view(series[:-24], 96, 0).transpose(0, 2, 1)
    future = sliding_window_view(series[96:], 24, 0).transpose(0, 2, 1)
    return load(sl.Sliding(series, spans), 256), lambda: (
        {"past": past[rows], "future": future[rows]} for rows in shuffled(len(past), 256)
    )
