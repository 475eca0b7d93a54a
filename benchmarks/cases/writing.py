"""Preparing and writing shards, and the commands. Each side gives the folder that it filled."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
import tokenizers

import shardloader as sl
from benchmarks.cases.case import Case
from benchmarks.cases.data import FEW_ROWS, ROWS, dense, empty_folder, lines, sentences
from benchmarks.storage import scratch


def stored(folders: Iterable[Path]) -> Iterator[dict]:
    for folder in folders:
        with sl.load(folder, 4096, workers=0) as loader:
            yield from loader


Writing = partial(Case, read=stored, fresh=True)


def prepared(source: Path, **options) -> Callable[[], list]:
    return lambda: [sl.prepare(source, empty_folder("ours"), progress=False, **options)]


def saved(make_arrays: Callable[[], dict]) -> Callable[[], list]:
    def save() -> list[Path]:
        folder = empty_folder("theirs")
        np.savez(folder / "shard.npz", **make_arrays())
        return [folder]

    return save


def columns_of(read: Callable[[Path], pa.Table], path: Path) -> dict:
    table = read(path)
    return {name: table[name].to_numpy() for name in table.column_names}


def numbers(rows: int = ROWS) -> pa.Table:
    x, y = dense(rows, 8).values()
    return pa.table({f"c{n}": x[:, n].astype(np.float64).round(4) for n in range(8)} | {"y": y})


def ragged(rows: list) -> dict:
    offsets = np.cumsum([0, *map(len, rows)])
    return {"ids.values": np.concatenate(rows), "ids.offsets": offsets}


@Writing("`prepare` of a numeric CSV", "`pyarrow.csv`")
def csv():
    pa.csv.write_csv(numbers(), path := scratch() / "numbers.csv")
    return prepared(path), saved(partial(columns_of, pa.csv.read_csv, path))


@Writing("`prepare` of JSON lines", "`pyarrow.json`")
def json_lines():
    path = scratch() / "numbers.jsonl"
    path.write_text("\n".join(map(json.dumps, numbers(ROWS // 4).to_pylist())))
    return prepared(path), saved(partial(columns_of, pa.json.read_json, path))


@Writing("`prepare` of Parquet", "`read_table`")
def parquet():
    pa.parquet.write_table(numbers(4 * ROWS), path := scratch() / "numbers.parquet")
    return prepared(path), saved(partial(columns_of, pa.parquet.read_table, path))


@cache
def tokenizer_file() -> str:
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(lines(FEW_ROWS // 4), 4000, show_progress=False)
    trained.save(path := str(scratch() / "tokenizer.json"))
    return path


@Writing("`prepare` with a tokenizer", "`encode_batch_fast`")
def tokenize():
    text, model = scratch() / "lines.txt", tokenizer_file()
    text.write_text("\n".join(lines(FEW_ROWS)), "utf-8")

    def by_hand() -> dict:
        encode = tokenizers.Tokenizer.from_file(model).encode_batch_fast
        return ragged([row.ids for row in encode(text.read_text("utf-8").splitlines())])

    return prepared(text, tokenize="text:ids", tokenizer=model), saved(by_hand)


def only_ids(folders: Iterable[Path]) -> Iterator[np.ndarray]:
    """Only prep also makes a loss mask."""
    return (batch["ids"] for batch in stored(folders))


TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@Case("`prepare` of chats", "`apply_chat_template`", only_ids, fresh=True)
def chat():
    from transformers import PreTrainedTokenizerFast

    path, model, texts = scratch() / "chats.jsonl", scratch() / "model", lines(FEW_ROWS // 2)
    with path.open("w") as file:
        for question, answer in zip(texts[::2], texts[1::2], strict=True):
            turns = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            print(json.dumps({"messages": turns}), file=file)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_file=tokenizer_file(), **tokens).save_pretrained(model)

    def by_hand() -> dict:
        chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
        tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
        return ragged(tokenizer.apply_chat_template(chats, return_dict=False))

    return prepared(path, chat="messages", tokenizer=model), saved(by_hand)


@cache
def id_arrays() -> list[np.ndarray]:
    table = sentences().part(0, ROWS // 2)
    return np.split(table.values, table.offsets[1:-1])


def written(fill: Callable[[sl.ShardWriter], object], **options) -> Callable[[], list]:
    def write() -> list[Path]:
        with sl.ShardWriter(folder := empty_folder("ours"), **options) as writer:
            fill(writer)
        return [folder]

    return write


@Writing("`write_batch` of matrices", "`np.savez`")
def write_dense():
    return written(lambda writer: writer.write_batch(dense())), saved(dense)


@Writing("`write_batch` of a list of arrays", "`np.savez`")
def write_ragged():
    ours = written(lambda writer: writer.write_batch({"ids": id_arrays()}), ragged=["ids"])
    return ours, saved(partial(ragged, id_arrays()))


@Writing("`write` of each row", "`np.savez`")
def write_rows():
    rows = [{"ids": ids} for ids in id_arrays()[: 2 * FEW_ROWS]]
    ours = written(lambda writer: list(map(writer.write, rows)), ragged=["ids"])
    return ours, saved(lambda: ragged([row["ids"] for row in rows]))


CSV_SCRIPT = """
import sys, numpy, pyarrow.csv
table = pyarrow.csv.read_csv(sys.argv[1])
numpy.savez(sys.argv[2] + "/shard", **{n: table[n].to_numpy() for n in table.column_names})
"""


@Writing("`shardloader prep` of a small CSV", "a script")
def command():
    pa.csv.write_csv(numbers(1000), path := scratch() / "small.csv")

    def run(*arguments) -> list[Path]:
        subprocess.run([sys.executable, *arguments, folder := empty_folder("out")], check=True)
        return [folder]

    ours = partial(run, "-m", "shardloader", "prep", "--quiet", path, "--out")
    return ours, partial(run, "-c", CSV_SCRIPT, path)
