"""`shardloader prep`: peak memory as the input grows, and speed beside the tokenizer alone."""

import csv
import io
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.workloads import NOVELS
from shardloader import prepare

TOKENIZERS = ["google-bert/bert-base-uncased", "openai-community/gpt2"]
MEMORY_CASES = {
    "text, words": ("txt", ["--tokenize", "text:ids"]),
    "CSV, classes, shuffled and split": (
        "csv",
        ["--classes", "label", "--shuffle", "--split", "train=0.9,val=0.1"],
    ),
    "JSON lines": ("jsonl", []),
}
# The kernel's own peak for this program. getrusage would count the parent's memory too.
PEAK_OF_COMMAND = """
import re, sys
from shardloader.cli import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_input(path: Path, megabytes: float) -> Path:
    """The novels over and over, in the format of the path's suffix."""
    lines = NOVELS.read_text("utf-8").splitlines()
    rows = [{"text": line, "label": f"class{len(line) % 10}"} for line in lines]
    if path.suffix == ".csv":
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(row.values() for row in rows)
        lines = buffer.getvalue().splitlines()
    elif path.suffix == ".jsonl":
        lines = [json.dumps(row) for row in rows]
    data = "\n".join([*lines, ""]).encode()
    copies, rest = divmod(int(megabytes * 1e6), len(data))
    with open(path, "wb") as file:
        file.write(b"text,label\n" if path.suffix == ".csv" else b"")
        file.writelines([data] * copies + [data[: data.rfind(b"\n", 0, rest) + 1]])
    return path


def peak_megabytes(source: Path, flags: list[str]) -> float:
    out = source.with_name("shards")
    command = [sys.executable, "-c", PEAK_OF_COMMAND, "prep", source, "--out", out, "-q", *flags]
    kibibytes = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    shutil.rmtree(out)
    source.unlink()
    return kibibytes * 1024 / 1e6


def memory(work: Path, sizes: tuple[float, float]) -> list[tuple[str, str]]:
    rows = []
    for label, (suffix, flags) in MEMORY_CASES.items():
        small, large = (
            peak_megabytes(write_input(work / f"input.{suffix}", size), flags) for size in sizes
        )
        rows.append(
            (
                f"peak memory for {sizes[0]:g} MB and {sizes[1]:g} MB: {label}",
                f"{small:.0f} MB and {large:.0f} MB ({large / small:.2f}x)",
            )
        )
    return rows


def speed(work: Path, name: str, seconds: float, repeats: int) -> list[tuple[str, str]]:
    """All of `prepare`, from file to shards, against `encode_batch` on lines already in memory."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_pretrained(name)
    tokenizer.save(str(work / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)

    def alone(lines: list[str], with_ids: bool) -> float:
        start = time.perf_counter()
        for first in range(0, len(lines), 4096):
            encodings = encode(lines[first : first + 4096])
            if with_ids:
                [encoding.ids for encoding in encodings]
        return time.perf_counter() - start

    def ours(source: Path) -> float:
        start = time.perf_counter()
        options = {"tokenize": "text:ids", "tokenizer": work / "tokenizer.json", "overwrite": True}
        prepare(source, work / "tokens", progress=False, **options)
        return time.perf_counter() - start

    # Releases differ more than tenfold in speed, so the input is sized by time.
    sample = write_input(work / "input.txt", 2).read_text("utf-8").splitlines()
    megabytes = round(max(2 * seconds / min(alone(sample, False) for _ in range(2)), 1))
    tiny = write_input(work / "tiny.txt", 0.001)
    start_up = min(ours(tiny) for _ in range(2))
    source = write_input(work / "input.txt", megabytes)
    lines = source.read_text("utf-8").splitlines()
    runs = [
        (ours(source) - start_up, alone(lines, False), alone(lines, True)) for _ in range(repeats)
    ]
    prep, bare, listed = map(statistics.median, zip(*runs, strict=True))
    label = f"{name}, tokenizers {tokenizers.__version__}, {megabytes} MB"
    return [
        (f"{label}: prep", f"{megabytes / prep:.1f} MB/s, after {start_up:.1f} s to start"),
        (f"{label}: prep's share of encode_batch's speed", f"{bare / prep:.0%}"),
        (f"{label}: the same, when the ids are read out too", f"{listed / prep:.0%}"),
    ]


def measure(
    work: Path, sizes: tuple[float, float] = (100, 1000), seconds: float = 3, repeats: int = 3
) -> list[tuple[str, str]]:
    speeds = [row for name in TOKENIZERS for row in speed(work, name, seconds, repeats)]
    return memory(work, sizes) + speeds
