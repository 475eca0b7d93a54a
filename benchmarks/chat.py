"""`prep --chat`, beside `apply_chat_template` in `datasets.map`."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import shardloader as sl
from benchmarks.figures import with_spread
from benchmarks.settings import scaled
from benchmarks.timing import interleaved
from benchmarks.workloads import NOVELS
from shardloader.memory.host import available_cores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = scaled(20_000, 50)


def write_chats(path: Path) -> Path:
    """One to three questions and answers in each, which are the text's paragraphs in order."""
    paragraphs = cycle(NOVELS.read_text("utf-8").splitlines())
    with open(path, "w") as file:
        for number in range(CHATS):
            turns = zip(cycle(["user", "assistant"]), islice(paragraphs, 2 + number % 3 * 2))
            messages = [{"role": role, "content": text} for role, text in turns]
            print(json.dumps({"messages": messages}), file=file)
    return path


def with_prep(source: Path, model: Path, out: Path):
    return sl.prepare(source, out, chat="messages", tokenizer=model, progress=False)


def with_datasets(source: Path, model: Path, out: Path, processes: int | None):
    """In one process, the tokenizer uses all cores by itself. No loss mask is made."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chats = datasets.Dataset.from_json(str(source), cache_dir=str(out))
    return chats.map(
        lambda batch: {"ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
        batched=True,
        num_proc=processes,
        remove_columns=chats.column_names,
        new_fingerprint="chat",  # or it would spend time on hashing the tokenizer
    )


def chats_a_second(make: Callable[[Path], object], out: Path) -> float:
    shutil.rmtree(out, ignore_errors=True)
    start = perf_counter()
    make(out)
    return CHATS / (perf_counter() - start)


def check_same_ids(shards: Path, mapped) -> None:
    with sl.load(shards, 1024, fields={"ids": sl.Field(flat=True)}) as loader:
        ours = np.concatenate([batch["ids"] for batch in loader])
    assert np.array_equal(ours, mapped.data["ids"].combine_chunks().flatten())


def measure(work: Path) -> list[tuple[str, str]]:
    """Each goes from JSON lines and a saved tokenizer to files of ids. Imports are not timed."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    model, source, cores = work / "model", write_chats(work / "chats.jsonl"), available_cores()
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    ours, theirs = partial(with_prep, source, model), partial(with_datasets, source, model)
    check_same_ids(ours(work / "ours").folder, theirs(work / "theirs", None))
    makers = {
        "prep --chat": ours,
        "datasets.map, one process": partial(theirs, processes=None),
        f"datasets.map, {cores} processes": partial(theirs, processes=cores),
    }
    rates = interleaved({n: partial(chats_a_second, makers[n], work / "out") for n in makers})
    prep, *others = map(median, rates.values())
    ratio, size = prep / max(others), source.stat().st_size / 1e6
    # Prep tokenizes each word of a megabyte once, so a shorter text, repeated, favours it.
    text = f"{size:.0f} MB of chats, from {NOVELS.stat().st_size / 1e6:.1f} MB of distinct text"
    return [
        ("input", text),
        *((f"chats a second: {n}", with_spread(rates[n])) for n in rates),
        ("prep over the faster `datasets.map`", f"{ratio:.2f}x"),
    ]
