"""Tensors, and the datasets that users bring from torch and Hugging Face."""

from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import shardloader as sl
from benchmarks.cases.case import Case
from benchmarks.cases.data import FEW_ROWS, ROWS, dense, load, numpy_loop, sentences, shuffled
from benchmarks.conditions import cores

LOADER = "the DataLoader"
tensors = partial(load, output="torch")


def tensor_dataset() -> TensorDataset:
    return TensorDataset(*map(torch.from_numpy, dense(4 * FEW_ROWS).values()))


@Case("a `TensorDataset`", LOADER)
def dataset():
    return tensors(tensor_dataset(), 256), DataLoader(tensor_dataset(), 256, shuffle=True)


@Case("a `Subset` of one", LOADER)
def subset():
    half = Subset(tensor_dataset(), range(0, 4 * FEW_ROWS, 2))
    return tensors(half, 256), DataLoader(half, 256, shuffle=True)


class Pairs(Dataset):
    def __init__(self) -> None:
        self.x, self.y = tensor_dataset().tensors

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> tuple:
        return self.x[row], self.y[row]


@Case("a `Dataset` that indexes tensors", LOADER)
def own_dataset():
    return tensors(Pairs(), 256), DataLoader(Pairs(), 256, shuffle=True)


class Images:
    def __len__(self) -> int:
        return FEW_ROWS // 20

    def __getitem__(self, row: int) -> tuple:
        return np.full((3, 128, 128), row, np.float32), row


@Case("a dataset of large arrays", LOADER)
def large_items():
    return tensors(Images(), 32), DataLoader(Images(), 32, shuffle=True)


class Slow:
    def __len__(self) -> int:
        return FEW_ROWS // 10

    def __getitem__(self, row: int) -> tuple:
        return np.full(64, row, np.float32), sum(range(row, row + 20_000))


@Case("a slow `__getitem__`", f"{LOADER} with workers")
def slow_items():
    theirs = DataLoader(Slow(), 32, True, num_workers=cores(), persistent_workers=True)
    return tensors(Slow(), 32), theirs


def padded(rows: list[dict]) -> dict:
    ids = pad_sequence([torch.as_tensor(row["ids"]) for row in rows], batch_first=True)
    return {"ids": ids, "label": torch.tensor([row["label"] for row in rows])}


@Case("`collate_fn`", LOADER)
def collate_fn():
    table = sentences(small=True)
    rows = [table.row(n) | {"ids": table.row(n)["ids"].copy()} for n in range(len(table))]
    theirs = DataLoader(rows, 64, shuffle=True, collate_fn=padded)
    return tensors(rows, 64, collate_fn=padded), theirs


@Case("a Hugging Face `Dataset`", LOADER)
def hugging_face():
    table = sentences(small=True).part(0, FEW_ROWS // 3)
    ids = pa.LargeListArray.from_arrays(table.offsets, table.values)
    rows = datasets.Dataset(pa.table({"ids": ids, "label": table.label}))
    fields = {"ids": sl.Field(dtype="int64", mask="mask"), "label": "label"}

    def with_mask(rows: list[dict]) -> dict:
        batch = padded(rows)
        return batch | {"mask": (batch["ids"] > 0).int()}

    theirs = DataLoader(rows.with_format("torch"), 64, shuffle=True, collate_fn=with_mask)
    return tensors(rows, 64, fields=fields), theirs


@Case("a cast to float16", "torch's `half`")
def float16():
    x = dense()["x"]
    return tensors({"x": x}, 256, fields={"x": sl.Field(dtype="float16")}), lambda: (
        {"x": torch.from_numpy(x.take(rows, 0)).half()} for rows in shuffled(ROWS, 256)
    )


@Case("`convert` in a pipe", "`from_numpy`")
def convert():
    return load(dense(), 256).pipe.convert("torch"), lambda: (
        {name: torch.from_numpy(array) for name, array in batch.items()}
        for batch in numpy_loop(dense())
    )
